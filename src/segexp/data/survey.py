"""One look inside each case's files, remembered until they change."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from segexp.data.readers.base import Case, Reader
from segexp.errors import UserError
from segexp.files import PACKAGE, digest, replacing, source_digest
from segexp.plugins import plugin_source
from segexp.specs.data import SliceAxis
from segexp.volumes.volume import PLANES, Volume, plane_of

_SAMPLED_VOXELS = 20_000
_AXIAL_AXES = {"axial": (0, 1, 2), "coronal": (1, 0, 2), "sagittal": (2, 0, 1)}
_CACHED_CODE = (
    "volumes",
    "data/readers",
    "data/scans.py",
    "data/survey.py",
    "data/grid.py",
    "data/cache.py",
)


class Structure(BaseModel):
    voxels: int
    centre: tuple[float, ...]


class Survey(BaseModel):
    """Sizes and positions are in axial order: (up, back, left)."""

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    ranges: list[tuple[float, float]]  # per channel
    foreground_ranges: list[tuple[float, float]]  # percentiles 0.5 and 99.5; empty if unlabelled
    foreground_extent: tuple[int, ...]
    labels: dict[int, Structure]
    image_digest: str
    label_digest: str

    @property
    def voxel_ml(self) -> float | None:
        return math.prod(self.spacing_mm) / 1000 if self.spacing_mm else None

    def sliced(self, slice_axis: SliceAxis) -> tuple[list[int], list[float] | None]:
        """The shape and spacing, with slices first."""
        order = _AXIAL_AXES[plane_of(self.shape, self.spacing_mm, slice_axis)]
        spacing_mm = [self.spacing_mm[axis] for axis in order] if self.spacing_mm else None
        return [self.shape[axis] for axis in order], spacing_mm


def looks_like_hounsfield(low: float, high: float) -> bool:
    """CT has fat or air well below zero; MR and rescaled images do not."""
    return low < -90 and high > 0


def cache_folder() -> Path:
    folder = Path(os.environ.get("SEGEXP_CACHE") or platformdirs.user_cache_dir("segexp"))
    folder = folder.expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds images
        (folder / "surveys").mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Set SEGEXP_CACHE.") from error
    if not os.access(folder / "surveys", os.W_OK):
        raise UserError(f"Cannot write to {folder}. Set SEGEXP_CACHE to another folder.")
    return folder


def generated_once(name: str, source: Path, write: Callable[[Path], None]) -> Path:
    """A synthetic dataset's folder in the cache, written anew when its `source` file changes."""
    root = cache_folder() / f"{name}-{source_digest(source)[:12]}"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            write(partial := root.with_suffix(".partial"))
            partial.rename(root)
    return root


def data_code_digest(reader: Reader) -> str:
    sources = [PACKAGE / name for name in _CACHED_CODE]
    return source_digest(*sources, *plugin_source(reader.spec.name))


def survey_case(reader: Reader, case: Case) -> Survey:
    try:
        stats = [(path.absolute(), path.stat()) for path in (*case.images, case.label)]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # The change time gives away a file swapped for another of the same size and date.
    stamps = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    key = digest(stamps, reader.spec.name, reader.spec.options, data_code_digest(reader))
    path = cache_folder() / "surveys" / f"{key}.json"
    with suppress(OSError, ValidationError):
        return Survey.model_validate_json(path.read_bytes())
    survey = measure(*(volume.reoriented(PLANES["axial"]) for volume in reader.read(case)))
    with replacing(path, durable=False) as scratch:
        scratch.write_text(survey.model_dump_json())
    return survey


def measure(image: Volume, label: Volume) -> Survey:
    labels = np.ascontiguousarray(label.array[0])
    flat_places = np.flatnonzero(labels.ravel() != 0)
    ids = labels.ravel()[flat_places]
    places = np.unravel_index(flat_places, labels.shape)
    counts = np.bincount(ids)
    sums = np.array([np.bincount(ids, weights=axis) for axis in places]).T
    sampled = tuple(axis[:: len(ids) // _SAMPLED_VOXELS + 1] for axis in places)
    return Survey(
        shape=image.shape,
        spacing_mm=image.spacing_mm,
        ranges=[(channel.min(), channel.max()) for channel in image.array],
        foreground_ranges=[
            tuple(np.percentile(channel[sampled], (0.5, 99.5)))
            for channel in image.array
            if len(ids)
        ],
        foreground_extent=tuple(np.ptp(axis) + 1 if len(ids) else 0 for axis in places),
        labels={
            int(i): Structure(voxels=counts[i], centre=tuple(sums[i] / counts[i]))
            for i in np.flatnonzero(counts)
        },
        image_digest=_content_digest(image, np.float32),
        label_digest=_content_digest(label, np.uint16),
    )


def _content_digest(volume: Volume, dtype: type) -> str:
    """The same for the same scan, however it is compressed, typed or oriented."""
    spacing = volume.spacing_mm and [round(size, 4) for size in volume.spacing_mm]
    state = xxhash.xxh3_128(repr((volume.array.shape, spacing)).encode())
    for channel in volume.array:
        for one_slice in channel:
            state.update(np.ascontiguousarray(one_slice, dtype).data)
    return state.hexdigest()
