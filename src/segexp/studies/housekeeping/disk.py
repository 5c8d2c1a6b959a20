"""Finding studies on disk, and measuring folders."""

import os
from contextlib import suppress
from pathlib import Path

from segexp.errors import UserError
from segexp.files import file_error
from segexp.records.folders import RunFolder, folder_name
from segexp.studies.activity import study_lock

_RUNS = ("*/fold*-seed*-*/", "*/seed*-*/", "tuning/*/fold*-seed*-*/")


def all_run_folders(study: Path) -> list[RunFolder]:
    """Of segmentation, pretraining and tuning, whether or not they count."""
    return [RunFolder(path) for pattern in _RUNS for path in sorted(study.glob(pattern))]


def is_study(path: Path) -> bool:
    with suppress(OSError):  # a colleague's private folder
        if (path / "study.json").exists() or study_lock(path).exists():
            return True
        return any(any(path.glob(pattern)) for pattern in _RUNS[:2])
    return False


def find_studies(output_dir: Path) -> list[Path]:
    try:
        return [path for path in sorted(output_dir.iterdir()) if is_study(path)]
    except OSError as error:
        raise file_error("read", output_dir, error) from error


def find_study(name: str, output_dir: Path) -> Path:
    """A folder, or the name of one in `output_dir`."""
    for path in (Path(name).expanduser(), output_dir / name, output_dir / folder_name(name)):
        if is_study(path):
            return path
    raise UserError(f"{name} is not a study's folder. `segexp status` lists the studies.")


def size_bytes(path: Path) -> int:
    """Links are not followed, and files may come and go meanwhile."""
    total, waiting = 0, [str(path)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    with suppress(OSError):
                        total += entry.stat(follow_symlinks=False).st_size
    return total


def last_written(*paths: Path) -> float:
    """The latest modification time among those that exist, or 0."""
    times = [0.0]
    for path in paths:
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)
