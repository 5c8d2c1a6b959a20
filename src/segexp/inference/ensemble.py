"""Which run folders a `run=` option means."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from segexp.errors import UserError
from segexp.records.folders import RunFolder, oldest_first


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
        if (folder := Path(",".join(pieces)).expanduser()).exists():
            yield folder
            pieces = []
    if pieces:
        raise UserError(f"{pieces[0]} is not a run folder: it does not exist.")


def _runs_in(folder: Path) -> list[Path]:
    inside = [RunFolder(path) for path in sorted(folder.glob("fold*-seed*-*"))]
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
