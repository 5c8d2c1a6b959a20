"""Bare arrays named `image` or `label` in HDF5 and npz files. They have no geometry."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from segexp.errors import UserError
from segexp.volumes import limits
from segexp.volumes.volume import PLANES, Source, Volume

SUFFIXES = {".npy.h5": ".npy.h5", ".h5": ".h5", ".npz": ".npz"}

_SLICES_LAST = "Arrays with a short or odd last axis were read as (rows, columns, slices)."
_LEAST_SQUARE_SIDE = 128  # two smaller sides are often equal by chance


def read_image(path: Path, axes: str | None = None) -> Volume:
    """`axes` are the directions of slices, rows and columns, where the dataset knows them."""
    return _as_volume(path, _read_array(path, "image"), axes)


def read_labels(path: Path, axes: str | None = None) -> Volume:
    return _as_volume(path, _read_array(path, "label"), axes)


def write(path: Path, stored: np.ndarray, source: Source, note: str) -> None:
    arrays: dict[str, Any] = {"image" if stored.dtype.kind == "f" else "label": stored}
    if note:
        arrays["note"] = np.frombuffer(note.encode(), np.uint8)[None]
    with path.open("wb+") as stream:
        if path.suffix.lower() == ".npz":
            np.savez_compressed(stream, **arrays)
        else:
            import h5py

            with h5py.File(stream, "w") as file:
                for key, values in arrays.items():
                    file.create_dataset(key, data=values, compression="gzip")


def read_note(path: Path) -> str:
    return _read_array(path, "note").astype(np.uint8).tobytes().decode(errors="replace")


def _as_volume(path: Path, array: np.ndarray, axes: str | None) -> Volume:
    axes = axes or PLANES["axial"]
    slices_last = _has_slices_last(array.shape)
    if slices_last:
        axes = axes[1:] + axes[0]
    source = Source(path, axes, array.shape, "arrays", slices_first=not slices_last)
    stack = array.reshape(1, -1, *array.shape[-2:])
    return Volume(stack, axes, None, None, source, remarks=(_SLICES_LAST,) * slices_last)


def _has_slices_last(shape: tuple[int, ...]) -> bool:
    """Slices are never narrow strips, and are more often square than as tall as they are many."""
    if len(shape) != 3:
        return False
    first, second, last = shape
    return 2 * last <= min(first, second) or last != first == second >= _LEAST_SQUARE_SIDE


def _read_array(path: Path, key: str) -> np.ndarray:
    lacking = UserError(f"{path} has no array named '{key}'.")
    if path.suffix.lower() == ".h5":
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            if (stored := file.get(key)) is None:
                raise lacking
            limits.check_size(path, stored.shape, most_axes=3)
            limits.check_type(path, stored.dtype)
            return stored[()]
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise lacking
        with archive.open(f"{key}.npy") as member:
            np.lib.format.read_magic(member)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
            limits.check_size(path, shape, most_axes=3)
            limits.check_type(path, dtype)
            limits.check_stored(path, shape, dtype.itemsize, archive.getinfo(member.name).file_size)
            count = math.prod(shape)
            values = np.frombuffer(bytearray(member.read(count * dtype.itemsize)), dtype, count)
            return values.reshape(shape, order="F" if is_fortran else "C")
