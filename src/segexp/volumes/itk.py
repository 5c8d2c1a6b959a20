"""NRRD and MetaImage, and 3D Slicer's segmentations, through SimpleITK."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from segexp.errors import import_extra
from segexp.volumes import limits
from segexp.volumes.segments import flatten, is_wanted
from segexp.volumes.volume import LPS_TO_RAS, Source, Volume, axes_of

# A result is one file, also where the scan's header and voxels are two.
SUFFIXES = {".nrrd": ".nrrd", ".nhdr": ".nrrd", ".mha": ".mha", ".mhd": ".mha"}

_NOTE_KEY = "segexp_note"
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:)(.+)", re.MULTILINE)
_MOST_HEADER_BYTES = 2**20


@dataclass(frozen=True)
class _Placement:
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    direction: tuple[float, ...]


def read_image(path: Path) -> Volume:
    return _decoded(path, _header(path))


def read_labels(path: Path, wanted: Collection[str] | None = None) -> Volume:
    """Slicer keeps segments in layers, so that they can overlap, and may crop them."""
    header = _header(path)
    volume = _decoded(path, header)
    if not (listed := list(_segments(header))):
        return volume
    layers = volume.array.transpose(0, 3, 2, 1)  # as they lie in memory
    present = {value: frozenset([name]) for name, layer, value in listed if layer == 0}
    labels, others = layers[0], [one for one in listed if one[1] > 0]
    if wanted is not None:
        labels, present = np.zeros(labels.shape, np.uint16), {}
        others = [one for one in listed if is_wanted(one[0], wanted)]
    if others or labels.dtype != np.uint8:
        masks = ((name, value, layers[layer] == value) for name, layer, value in others)
        labels, present = flatten(path, labels.astype(np.uint16, copy=False), masks, present)
    source = replace(volume.source, shape=volume.shape, cropped=True)
    return replace(volume, array=labels.T[None], segments=present, source=source)


def write(path: Path, stored: np.ndarray, source: Source, note: str) -> None:
    sitk = import_extra("SimpleITK", "itk")
    placement: _Placement = source.header
    axes = len(placement.origin)
    stored = stored.reshape(*source.shape[:axes], -1)
    voxels = stored.transpose(*reversed(range(axes)), axes)
    is_vector = voxels.shape[-1] > 1
    image = sitk.GetImageFromArray(voxels if is_vector else voxels[..., 0], isVector=is_vector)
    image.SetOrigin(placement.origin)
    image.SetSpacing(placement.spacing)
    image.SetDirection(placement.direction)
    if note:
        image.SetMetaData(_NOTE_KEY, note)
    try:
        sitk.WriteImage(image, str(path), useCompression=True, imageIO=_image_io(path))
    except RuntimeError as error:
        raise OSError(_reason(error)) from error


def read_note(path: Path) -> str:
    header = _header(path)
    return header.GetMetaData(_NOTE_KEY) if header.HasMetaDataKey(_NOTE_KEY) else ""


def has_segments(path: Path) -> bool:
    with limits.naming_failures(path):
        return any(_segments(_header(path)))


def data_files(path: Path) -> list[Path]:
    """The file in which a detached header's voxels lie. SimpleITK does not tell."""
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return []
    with limits.naming_failures(path), path.open("rb") as header:
        names = _DATA_FILE.findall(header.read(_MOST_HEADER_BYTES))
    files = (path.parent / os.fsdecode(name.strip()) for name in names)
    return [file for file in files if file.is_file()]


def _image_io(path: Path) -> str:
    return "NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO"


def _reason(error: RuntimeError) -> str:
    """ITK's messages start with a place in its own source."""
    return str(error).strip().splitlines()[-1]


def _header(path: Path) -> Any:
    reader = import_extra("SimpleITK", "itk").ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(_image_io(path))
    path.open("rb").close()  # ITK does not tell an unreadable file from a damaged one
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise ValueError(_reason(error)) from error
    return reader


def _decoded(path: Path, header: Any) -> Volume:
    size, components = header.GetSize(), header.GetNumberOfComponents()
    limits.check_size(path, (*size, 1)[: max(len(size), 3)] + (components,) * (components > 1))
    if path.suffix.lower() in (".nrrd", ".mha"):
        limits.check_stored(path, size, components, path.stat().st_size * limits.MOST_COMPRESSION)
    try:
        image = header.Execute()
    except RuntimeError as error:
        raise ValueError(_reason(error)) from error
    voxels = np.asarray(_Voxels(image))
    limits.check_type(path, voxels.dtype)
    voxels = np.moveaxis(voxels, -1, 0) if components > 1 else voxels
    array = voxels.reshape(-1, *(*size, 1)[2::-1]).transpose(0, 3, 2, 1)

    rank = min(len(size), 3)
    direction = np.reshape(image.GetDirection(), (len(size), -1))[:rank, :rank]
    origin, spacing = image.GetOrigin()[:rank], image.GetSpacing()[:rank]
    affine = np.eye(4)
    affine[:rank, :rank], affine[:rank, 3] = direction * spacing, origin
    affine = LPS_TO_RAS @ affine
    axes = axes_of(path, affine)
    shape = size[:rank] if len(array) == 1 else (*array.shape[1:], len(array))
    placement = _Placement(origin, spacing, tuple(direction.flat))
    source = Source(path, axes, shape, "itk", header=placement)
    spacing_mm = limits.checked_spacing(path, np.array((*spacing, 1.0)[:3]))
    if _image_io(path) == "NrrdImageIO" and not header.HasMetaDataKey("NRRD_space"):
        # A bare array, for which ITK makes up a place, and a spacing of 1 if it has none.
        return Volume(array, axes, None if set(spacing) == {1} else spacing_mm, None, source)
    return Volume(array, axes, spacing_mm, affine, source)


class _Voxels:
    """Lends an image's memory to numpy, and keeps the image alive for as long as that is used."""

    def __init__(self, image: Any) -> None:
        self.image = image
        view = import_extra("SimpleITK", "itk").GetArrayViewFromImage(image)
        self.__array_interface__ = view.__array_interface__


def _segments(header: Any) -> Iterator[tuple[str, int, int]]:
    """Each one's name, layer and value. Before Slicer 4.11, each had a layer to itself."""
    for number in takewhile(lambda n: header.HasMetaDataKey(f"Segment{n}_Name"), count()):
        layer, value = (
            int(header.GetMetaData(key)) if header.HasMetaDataKey(key) else default
            for key, default in (
                (f"Segment{number}_Layer", number),
                (f"Segment{number}_LabelValue", 1),
            )
        )
        yield header.GetMetaData(f"Segment{number}_Name").strip(), layer, value
