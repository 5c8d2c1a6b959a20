"""Which run folders a `run=` option means."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.records.folders import RunFolder, folder_name, oldest_first, run_folders


def find_runs(texts: Sequence[str | Path]) -> list[Path]:
    """A variant's folder stands for the newest finished run of each of its folds and seeds."""
    runs = [run for folder in _folders(texts) for run in _runs_in(folder)]
    if not runs:
        raise UserError("Give at least one run folder.")
    return list({run.resolve(): run for run in runs}.values())


def _folders(texts: Sequence[str | Path]) -> Iterator[Path]:
    """Variants have names such as `init=glorot,skip=repeat`, which a list has cut in two."""
    pieces: list[str] = []
    for text in texts:
        pieces.append(str(text))
        folder = Path(",".join(pieces)).expanduser()
        if not folder.exists():  # perhaps a variant's name as typed, with its colon
            folder = folder.parent / folder_name(folder.name)
        if folder.exists():
            yield folder
            pieces = []
    if pieces:
        raise UserError(f"{pieces[0]} is not a run folder: it does not exist.")


def _runs_in(folder: Path) -> list[Path]:
    inside = [RunFolder(path) for path in sorted(folder.glob("fold*-seed*-*"))]
    if not inside and (of_study := run_folders(folder)):
        variants = listing(sorted({run.path.parent.name for run in of_study}))
        raise UserError(f"{folder} is a whole study. Give one of its variants: {variants}.")
    if not inside:
        return [folder]
    if pending := {r.repeat for r in inside} - {r.repeat for r in inside if r.summary.exists()}:
        raise UserError(
            f"{min(pending)} in {folder} has not finished. Repeat its command, or list the runs "
            "to use: run=[RUN,RUN]."
        )
    over = [run for run in inside if run.summary.exists()]
    newest = {run.repeat: run for run in oldest_first(over)}
    return sorted(run.path for run in newest.values())
