"""Reading and writing any format, by its adapter. DICOM, a scan of many files, is in `dicom`."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from segexp.errors import UserError
from segexp.files import replacing
from segexp.volumes import arrays, itk, nifti, pictures
from segexp.volumes.limits import naming_failures
from segexp.volumes.volume import Volume, as_stored

FORMATS = "NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG, TIFF, BMP, GIF, HDF5 or .npz"

_ADAPTERS = {"nifti": nifti, "arrays": arrays, "itk": itk, "pictures": pictures}
_BY_SUFFIX = {suffix: adapter for adapter in _ADAPTERS.values() for suffix in adapter.SUFFIXES}


def volume_name(path: Path) -> str | None:
    """The file's name without its suffix; None for hidden files and other formats."""
    suffix = _suffix(path)
    return path.name[: -len(suffix)] if suffix and not path.name.startswith(".") else None


def adapter_of(path: Path) -> ModuleType | None:
    return _BY_SUFFIX.get(_suffix(path))


def is_nifti(path: Path) -> bool:
    return adapter_of(path) is nifti


def is_picture(path: Path) -> bool:
    return adapter_of(path) is pictures


def may_name_segments(path: Path) -> bool:
    """From its header alone: whether a label file could have names or colours for its values."""
    adapter = adapter_of(path)
    if adapter is pictures:
        return pictures.has_palette_or_colour(path)
    return itk.has_segments(path) if adapter is itk else adapter is None


def result_suffix(path: Path) -> str:
    """The suffix of what is predicted from this file: its own, spelled alike, where that serves."""
    suffix = _suffix(path)
    with suppress(UserError):
        if suffix in (".tif", ".tiff", ".gif") and pictures.has_pages(path):
            return ".tif"
    adapter = _BY_SUFFIX[suffix]
    return path.name[-len(suffix) :] if adapter in (nifti, arrays) else adapter.SUFFIXES[suffix]


def read_volume(
    path: Path,
    key: Literal["image", "label"] = "image",
    headerless_axes: str | None = None,
    segments: Collection[str] | None = None,
) -> Volume:
    """Of a file with named segments, only `segments` are read, or all by default."""
    adapter = adapter_of(path)
    if adapter is None:
        raise UserError(f"{path} is not a {FORMATS} file.")
    read = adapter.read_image if key == "image" else adapter.read_labels
    with naming_failures(path):
        if adapter is arrays:
            return read(path, headerless_axes)
        return read(path, segments) if read is itk.read_labels else read(path)


def write_volume(path: Path, array: np.ndarray, like: Volume, note: str = "") -> None:
    """Store (channels or frames, slices, rows, columns) in the geometry that `like` came in.

    `note`, of up to 80 ASCII characters, says what the file is.
    """
    with replacing(path) as scratch:
        _ADAPTERS[like.source.format].write(scratch, as_stored(array, like), like.source, note)


def read_note(path: Path) -> str:
    """The note that `write_volume` left; empty if there is none or the file is unreadable."""
    with suppress(UserError), naming_failures(path):
        if adapter := adapter_of(path):
            return adapter.read_note(path)
    return ""


def _suffix(path: Path) -> str:
    name = path.name.lower()
    return next((suffix for suffix in _BY_SUFFIX if name.endswith(suffix)), "")
