"""CSV files whose text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.errors import UserError
from segexp.files import write_text

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")

_TEXT_COLUMNS = ("case", "patient", "split", "class", "empty", "protocol", "group", "phase")


def write_table(
    path: Path, rows: Iterable[Mapping[Any, Any]], columns: Sequence[str] | None = None
) -> None:
    """Write CSV in which undefined values are blank and no text can run as a formula."""
    rows = list(rows)
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def read_table(path: Path) -> pd.DataFrame:
    """Read what `write_table` wrote. Names such as `007` and `NA` stay text."""
    import pandas as pd

    try:
        return pd.read_csv(
            path,
            converters=dict.fromkeys(_TEXT_COLUMNS, lambda text: text.removeprefix("'")),
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if value is None or value != value else value
