"""What every adapter checks in a header before it decodes, and how damage is reported."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from segexp.errors import UserError
from segexp.files import file_error

MAX_VOXELS = 2**30
MOST_COMPRESSION = 1032  # of the deflate format


@contextmanager
def naming_failures(path: Path, *, quote_cause: bool = True) -> Iterator[None]:
    """A parser's own words may cite the header, so they are left out where it names a patient."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UserError, MemoryError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise file_error("read", path, error) from error
    except Exception as error:  # on damaged bytes, these parsers raise a dozen unrelated kinds
        cause = f": {' '.join(str(error).split())}" if quote_cause else "."
        raise UserError(f"{path} is truncated, damaged or of another format{cause}") from error


def check_size(path: Path, shape: Sequence[int], most_axes: int = 4) -> None:
    size = " x ".join(map(str, shape))
    if math.prod(shape) > MAX_VOXELS:
        raise UserError(f"{path} claims {size} voxels; the limit is {MAX_VOXELS:,}.")
    if len(shape) < 2 or min(shape) < 1 or sum(n > 1 for n in shape[3:]) > most_axes - 3:
        raise UserError(f"{path} has shape {size}; expected 2 to {most_axes} axes.")


def check_type(path: Path, dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise UserError(f"{path} holds {dtype} values; expected real numbers.")


def check_stored(path: Path, shape: Sequence[int], bytes_each: int, most_bytes: int) -> None:
    """Before any memory is set aside for what a header claims."""
    if math.prod(shape) * bytes_each > most_bytes:
        raise UserError(
            f"{path} is truncated: it is too small for its {math.prod(shape):,} voxels."
        )


def checked_spacing(path: Path, spacing_mm: np.ndarray) -> tuple[float, ...]:
    if not all(0 < size < math.inf for size in spacing_mm.tolist()):
        raise UserError(f"{path} has an impossible voxel spacing: {spacing_mm.tolist()}.")
    return tuple(spacing_mm.tolist())
