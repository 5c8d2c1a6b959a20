"""One look inside each case's files, remembered until they change."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from pydantic import BaseModel, TypeAdapter, ValidationError

from segexp.data.intensity import bulk_of, quantiles
from segexp.data.readers.base import Case, Reader
from segexp.data.scans import file_stamps
from segexp.errors import UserError
from segexp.files import PACKAGE, digest, file_lock, replacing
from segexp.specs.data import Bulk, SliceAxis
from segexp.user_code import code_digest, user_code
from segexp.volumes.volume import PLANES, Volume, plane_of

_SAMPLED_VOXELS = 5_000
_AXIAL_AXES = {"axial": (0, 1, 2), "coronal": (1, 0, 2), "sagittal": (2, 0, 1)}
_AFTER_THE_CACHE = {"augment", "batches", "modules", "photos", "splits", "windows", "__pycache__"}

_adapter: Callable[[object], TypeAdapter] = cache(TypeAdapter)


class CacheError(UserError):
    """A fault of the cache, and not of the case that met it."""


class Structure(BaseModel):
    voxels: int
    centre: tuple[float, ...]
    cut_off: bool  # by the first or the last slice
    ranges: list[tuple[float, float]]  # per channel: its values' 5th and 95th percentiles


class Survey(BaseModel):
    """Sizes and positions are in axial order: (up, back, left)."""

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    ranges: list[tuple[float, float]]  # per channel
    bulks: list[Bulk]  # per channel
    foreground_extent: tuple[int, ...]
    labels: dict[int, Structure]  # without the background and the ignore label
    ignored_voxels: int
    image_digest: str
    label_digest: str
    remarks: tuple[str, ...]  # on how the files were interpreted
    stamp: str = ""  # of the files, when they were read

    @property
    def voxel_ml(self) -> float | None:
        return math.prod(self.spacing_mm) / 1000 if self.spacing_mm else None

    def axis_order(self, slice_axis: SliceAxis) -> tuple[int, ...]:
        """The axes that become slices, rows and columns."""
        return _AXIAL_AXES[plane_of(self.shape, self.spacing_mm, slice_axis)]

    def sliced(self, slice_axis: SliceAxis) -> tuple[list[int], list[float] | None]:
        """The shape and spacing, with slices first."""
        order = self.axis_order(slice_axis)
        spacing_mm = [self.spacing_mm[axis] for axis in order] if self.spacing_mm else None
        return [self.shape[axis] for axis in order], spacing_mm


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


@contextmanager
def writing_to_cache(path: Path) -> Iterator[Path]:
    try:
        with replacing(path, durable=False) as scratch:
            yield scratch
    except UserError as error:
        cause = getattr(error.__cause__, "strerror", None) or error
        raise CacheError(
            f"Cannot write to the cache in {path.parent}: {cause}. Make room there, or set "
            "SEGEXP_CACHE to another folder."
        ) from error


def remembered[Finding](key: str, kind: type[Finding], find: Callable[[], Finding]) -> Finding:
    """What `find` gives, from the cache if it was found under this key before."""
    path, adapter = cache_folder() / "surveys" / f"{key}.json", _adapter(kind)
    with suppress(OSError, ValidationError):
        return adapter.validate_json(path.read_bytes())
    finding = find()
    with writing_to_cache(path) as scratch:
        scratch.write_bytes(adapter.dump_json(finding))
    return finding


def generated_once(name: str, source: Path, write: Callable[[Path], None]) -> Path:
    """A synthetic dataset's folder in the cache, written anew when its `source` file changes."""
    root = cache_folder() / f"{name}-{code_digest(source)[:12]}"
    with file_lock(Path(f"{root}.lock")):
        if not root.exists():
            write(partial := root.with_suffix(".partial"))
            partial.rename(root)
    return root


def data_code_digest(reader: Reader) -> str:
    return _code_digest(id(type(reader)), reader.spec.name)


@cache
def _code_digest(_class_id: int, name: str) -> str:
    """Once for each class: an edit has no effect until the reader is imported anew."""
    ours = [path for path in (PACKAGE / "data").glob("[!.]*") if path.stem not in _AFTER_THE_CACHE]
    return digest(code_digest(PACKAGE / "volumes", *sorted(ours)), user_code(name))


def stamp_of(reader: Reader, case: Case) -> str:
    """Changes with the case's files, and with how they are read."""
    files = file_stamps([*case.images, case.label, *case.more_labels])
    reading = reader.spec.name, reader.spec.options, reader.declared_labels(), reader.reading_key()
    return digest(files, case, reading, data_code_digest(reader))


def survey_case(reader: Reader, case: Case) -> Survey:
    stamp = stamp_of(reader, case)

    def look() -> Survey:
        image, label = (volume.reoriented(PLANES["axial"]) for volume in reader.read(case))
        survey = measure(image, label, reader.declared_labels().ignore)
        return survey.model_copy(update={"stamp": stamp})

    return remembered(stamp, Survey, look)


def measure(image: Volume, label: Volume, ignore: int | None = None) -> Survey:
    labels = np.ascontiguousarray(label.array[0]).ravel()
    labelled = labels != 0
    ignored_voxels = 0 if ignore is None else int(np.count_nonzero(labels == ignore))
    flat_places = np.flatnonzero(labelled & (labels != ignore) if ignored_voxels else labelled)
    extent = [np.ptp(axis) + 1 if len(axis) else 0 for axis in _indices(flat_places, label.shape)]
    ids = labels[flat_places]
    by_id, counts = flat_places[np.argsort(ids, kind="stable")], np.bincount(ids)
    ends = np.cumsum(counts)
    return Survey(
        shape=image.shape,
        spacing_mm=image.spacing_mm,
        ranges=[(channel.min(), channel.max()) for channel in image.array],
        bulks=[bulk_of(channel) for channel in image.array],
        foreground_extent=tuple(extent),
        labels={
            int(i): _structure(image, by_id[ends[i] - counts[i] : ends[i]])
            for i in np.flatnonzero(counts)
        },
        ignored_voxels=ignored_voxels,
        image_digest=_content_digest(image, np.float32),
        label_digest=_content_digest(label, np.uint16),
        remarks=tuple(dict.fromkeys(image.remarks + label.remarks)),
    )


def is_as_surveyed(image: Volume, label: Volume, survey: Survey) -> bool:
    image, label = (volume.reoriented(PLANES["axial"]) for volume in (image, label))
    found = _content_digest(image, np.float32), _content_digest(label, np.uint16)
    return found == (survey.image_digest, survey.label_digest)


def _structure(image: Volume, flat_places: np.ndarray) -> Structure:
    count, slice_size = len(flat_places), math.prod(image.shape[1:])
    sampled = tuple(_indices(flat_places[:: count // _SAMPLED_VOXELS + 1], image.shape))
    ranges = (quantiles(np.sort(channel[sampled]), 0.05, 0.95) for channel in image.array)
    first_slice, last_slice = flat_places[[0, -1]] // slice_size
    return Structure(
        voxels=count,
        centre=tuple(axis.mean() for axis in _indices(flat_places, image.shape)),
        cut_off=bool(first_slice == 0 or last_slice == image.shape[0] - 1),
        ranges=[(darkest, brightest) for darkest, brightest in ranges],
    )


def _indices(flat_places: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """One axis at a time, since a whole body has a hundred million labelled voxels."""
    for axis, size in enumerate(shape):
        yield flat_places // math.prod(shape[axis + 1 :]) % size


def _content_digest(volume: Volume, dtype: type) -> str:
    """The same for the same scan, however it is compressed, typed or oriented."""
    spacing = volume.spacing_mm and [round(size, 4) for size in volume.spacing_mm]
    state = xxhash.xxh3_128(repr((volume.array.shape, spacing)).encode())
    for channel in volume.array:
        for one_slice in channel:
            state.update(np.ascontiguousarray(one_slice, dtype).data)
    return state.hexdigest()
