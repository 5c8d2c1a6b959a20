"""NIfTI, through nibabel."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from segexp.errors import UserError
from segexp.volumes import limits
from segexp.volumes.volume import Source, Volume, axes_of

# Each suffix that is read, and the suffix of its results.
SUFFIXES = {".nii.gz": ".nii.gz", ".nii": ".nii"}

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns

logging.getLogger("nibabel.global").setLevel(logging.ERROR)


def read_image(path: Path) -> Volume:
    compressed = path.suffix.lower() == ".gz"
    with igzip.open(path) if compressed else path.open("rb") as stream:  # twice zlib's speed
        kind = nib.Nifti2Image if nib.Nifti2Header.may_contain_header(stream.read(540)) else None
        stream.seek(0)
        image: Any = (kind or nib.Nifti1Image).from_stream(stream)
        limits.check_size(path, image.shape)
        limits.check_type(path, image.get_data_dtype())
        most_bytes = path.stat().st_size * (limits.MOST_COMPRESSION if compressed else 1)
        limits.check_stored(path, image.shape, image.get_data_dtype().itemsize, most_bytes)
        array = np.asanyarray(image.dataobj)
        stream.read(1)  # gzip verifies its checksum only at the end
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="))
    # Channels are on the fourth axis or, as ITK writes them, on the fifth.
    array = np.moveaxis(array.reshape((*(*array.shape, 1)[:3], -1), order="F"), -1, 0)

    placed = image.header["sform_code"] or image.header["qform_code"]
    axes = axes_of(path, image.affine) if placed else "LPS"
    source = Source(path, axes, image.shape, "nifti", header=image)
    return Volume(array, axes, _spacing_mm(path, image), image.affine if placed else None, source)


def read_labels(path: Path) -> Volume:
    """Whole numbers that were stored through `scl_slope` come back up to half a step off."""
    volume = read_image(path)
    image = volume.source.header
    step = abs(image.dataobj.slope)
    if step >= 1 or image.get_data_dtype().kind == "f":
        return volume
    whole = np.rint(volume.array)
    is_whole = np.abs(volume.array - whole) <= 0.501 * step
    return replace(volume, array=np.where(is_whole, whole, volume.array))


def write(path: Path, stored: np.ndarray, source: Source, note: str) -> None:
    image = _like(stored, source.header)
    image.header["descrip"] = note
    with path.open("wb") as file:
        if path.suffix.lower() == ".gz":
            # With no name or time in it, the same result gives the same bytes.
            with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
                image.to_stream(stream)
        else:
            image.to_stream(file)


def read_note(path: Path) -> str:
    return nib.load(path).header["descrip"].item().decode(errors="replace")  # type: ignore[index]


def placed_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> Volume:
    """A volume of (frames, x, y, z) from another format, whose results are NIfTI."""
    spacing_mm = limits.checked_spacing(path, nib.affines.voxel_sizes(affine))
    axes = axes_of(path, affine)
    shape = array.shape[1:] if len(array) == 1 else (*array.shape[1:], len(array))
    return Volume(
        array, axes, spacing_mm, affine, Source(path, axes, shape, "nifti", header=affine)
    )


def _like(stored: np.ndarray, model: Any) -> Any:
    """An image with the geometry of another, or of an affine."""
    if isinstance(model, np.ndarray):
        image = nib.Nifti1Image(stored, model)
        image.set_qform(model, "scanner")
        image.set_sform(model, "scanner")
        image.header.set_xyzt_units("mm")
        return image
    header = model.header.copy()
    header.extensions.clear()
    header.set_data_dtype(stored.dtype)
    header["cal_min"] = header["cal_max"] = 0
    # With no affine given, nibabel keeps the header's sform, qform and pixdim as they are.
    return type(model)(stored, None, header)


def _spacing_mm(path: Path, image: Any) -> tuple[float, ...]:
    """ACDC's affine carries no spacing; other tools fill the affine and leave pixdim at 1."""
    mm_per_unit = _MM_PER_UNIT.get(int(image.header["xyzt_units"]) & 7, 1.0)
    pixdim = np.abs(image.header["pixdim"][1:4]).astype(float)
    steps = nib.affines.voxel_sizes(image.affine)
    spacing_mm = limits.checked_spacing(
        path, (steps if np.allclose(pixdim, 1) else pixdim) * mm_per_unit
    )
    used = np.array((*image.shape, 1)[:3]) > 1
    agrees = np.isclose(pixdim, steps, rtol=1e-2)
    if agrees[used].all() or np.allclose(pixdim, 1) or np.allclose(steps, 1, atol=1e-3):
        return spacing_mm
    # Under a gantry tilt, pixdim holds the distance between the slices' planes.
    between_planes = 1 / np.linalg.norm(np.linalg.inv(image.affine[:3, :3]), axis=1)
    if (agrees | np.isclose(pixdim, between_planes, rtol=1e-2))[used].all():
        return spacing_mm
    by_sform, by_pixdim = (
        " x ".join(f"{size * mm_per_unit:.4g}" for size in sizes) for sizes in (steps, pixdim)
    )
    raise UserError(
        f"{path} gives two voxel spacings: {by_sform} mm in its sform and {by_pixdim} mm in "
        "pixdim. Save it again with the right one in both."
    )
