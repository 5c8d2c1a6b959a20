"""A table, and its Markdown, LaTeX and CSV forms. Users' names stay text in each."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segexp.files import write_text
from segexp.records.tables import write_table
from segexp.reporting.latex import tabular

BLANK = "\N{EN DASH}"
MINUS = "\N{MINUS SIGN}"

# An underscore between letters or digits is not markup.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    caption: str
    rows: Sequence[Mapping[str, str]]  # heading to cell, as a reader sees it
    records: Sequence[Mapping[Any, Any]] | None = None  # unrounded, for CSV; by default the rows
    text_columns: tuple[str, ...] = ()  # aligned left, as the first column always is

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def cells(self) -> list[list[str]]:
        headings = self.headings
        return [[row.get(heading, BLANK) for heading in headings] for row in self.rows]

    @property
    def is_text(self) -> list[bool]:
        return [i == 0 or heading in self.text_columns for i, heading in enumerate(self.headings)]

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            escaped = (_MARKDOWN.sub(r"\\\g<0>", _one_line(cell)) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        rule = line([":--" if text else "--:" for text in self.is_text])
        return line(self.headings) + rule + "".join(map(line, self.cells))

    def latex(self) -> str:
        cells = [list(map(_one_line, row)) for row in self.cells]
        return f"% {_one_line(self.caption)}\n{tabular(self.headings, cells, self.is_text)}"

    def save(self, stem: Path) -> None:
        """Write `stem.md`, `stem.tex` and `stem.csv`."""
        write_text(stem.with_name(f"{stem.name}.md"), self.markdown())
        write_text(stem.with_name(f"{stem.name}.tex"), self.latex())
        write_table(stem.with_name(f"{stem.name}.csv"), self.records or self.rows)


def number(value: float | None, decimals: int, *, signed: bool = False) -> str:
    if value is None or value != value:
        return BLANK
    return f"{value:{'+' if signed else 'z'},.{decimals}f}".replace("-", MINUS)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(counts: Collection[float], noun: str) -> str:
    """`3 seeds`, or `3 to 7 seeds`."""
    least, most = int(min(counts)), int(max(counts))
    return f"{least:,} to " * (least < most) + counted(most, noun)


def listed(items: Iterable[str]) -> str:
    """`a, b and c`."""
    items = list(items)
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def quoted(name: str) -> str:
    """In quotation marks where a sentence would hide the name's ends."""
    return f'"{name}"' if {",", " "} & set(name) else name


def _one_line(text: str) -> str:
    return " ".join(text.split())
