"""Preprocessed slices on disk, shared by all runs.

Each case is one file named after its content and the settings, and renamed into
place when whole. So nothing goes stale, and builders that race or die do no harm.
"""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from segexp.data.dataset import Dataset
from segexp.data.grid import Grid
from segexp.data.labels import IGNORED, LabelScheme, resliced_labels
from segexp.data.readers.base import Case
from segexp.data.scans import in_threads
from segexp.data.survey import CacheError, cache_folder, data_code_digest, writing_to_cache
from segexp.files import digest
from segexp.records.leases import lease

ANCHORS_PER_SLICE = 32
_BYTES = np.dtype(np.float16).itemsize
_AFTER_THE_CACHE = (
    *("patch_size", "whole_slices", "anisotropy", "rare_share", "class_share"),
    *("context", "context_mm", "repeat_channels"),
)


@dataclass(frozen=True)
class CachedCase:
    path: Path
    shape: tuple[int, ...]  # (slices, image channels and then the labels, rows, columns)
    offset: int  # of the slices in the file
    # (slices, ANCHORS_PER_SLICE, 3): the row, column and class of places on a structure. In a
    # slice without one, they are a neighbour's, with class 0, or `IGNORED` if it is unannotated.
    marks: np.ndarray

    def read(self, *where: Any) -> np.ndarray:
        """A slice of each axis, or for the first any indices.

        Plain reads: a mapped file that is cut short would end the process with SIGBUS.
        """
        where += (slice(None),) * (len(self.shape) - len(where))
        depths, planes, rows = (np.arange(self.shape[i])[where[i]].tolist() for i in range(3))
        _, plane_count, row_count, columns = self.shape
        block = np.empty((len(depths), len(planes), len(rows), columns), np.float16)
        try:
            with self.path.open("rb") as file:
                for depth, plane in np.ndindex(block.shape[:2]):
                    row = (depths[depth] * plane_count + planes[plane]) * row_count + rows[0]
                    file.seek(self.offset + row * columns * _BYTES)
                    if file.readinto(block[depth, plane].data) < block[depth, plane].nbytes:
                        raise self._lost("it was cut short")
        except OSError as error:
            raise self._lost(error.strerror or str(error)) from error
        return block[..., where[3]]

    def _lost(self, cause: str) -> CacheError:
        return CacheError(
            f"The cache was deleted or damaged during the run ({self.path}: {cause}). Repeat the "
            "command, which builds it again."
        )


def cached_cases(dataset: Dataset, cases: Sequence[Case]) -> list[CachedCase]:
    settings = {k: v for k, v in dataset.plan.recipe().items() if k not in _AFTER_THE_CACHE}
    folder = cache_folder() / "slices" / digest(settings, data_code_digest(dataset.reader))
    lease(folder, dataset.name, holder=dataset)

    def path_of(case: Case) -> Path:
        survey = dataset.surveys[case]
        return folder / f"{digest(survey.image_digest, survey.label_digest)}.npy"

    found = {}
    for case in cases:
        with suppress(OSError, ValueError, EOFError), path_of(case).open("rb") as file:
            found[case] = _open(path_of(case), file)
    missing = [case for case in cases if case not in found]
    built = in_threads(lambda case: _build(dataset, case, path_of(case)), missing)
    found |= dict(zip(missing, built, strict=True))
    return [found[case] for case in cases]


def _open(path: Path, file: BinaryIO) -> CachedCase:
    """The file holds the slices' shape and the marks as two .npy arrays, and then the slices."""
    shape, marks = tuple(np.load(file).tolist()), np.load(file)
    if path.stat().st_size != file.tell() + math.prod(shape) * _BYTES:
        raise EOFError
    return CachedCase(path, shape, file.tell(), marks)


def _build(dataset: Dataset, case: Case, path: Path) -> CachedCase:
    plan = dataset.plan
    image, label = (volume.sliced(plan.slice_axis) for volume in dataset.read(case))
    grid = Grid.of(image, plan)
    labels = grid.labels(resliced_labels(LabelScheme.of(plan).indices(label.array[0]), grid.slices))
    slices = torch.cat([grid.images(image, plan).half(), labels[:, None].half()], dim=1)
    marks, head = _marks(labels.numpy()), io.BytesIO()
    np.save(head, slices.shape)
    np.save(head, marks)
    with writing_to_cache(path) as scratch:
        scratch.write_bytes(b"".join([head.getvalue(), slices.contiguous().numpy().data]))
    return CachedCase(path, tuple(slices.shape), head.tell(), marks)


def _marks(labels: np.ndarray) -> np.ndarray:
    """Pixels spread evenly over each slice's classes. An empty slice borrows the nearest one's."""
    marks = np.zeros((len(labels), ANCHORS_PER_SLICE, 3), np.int16)
    marks[..., :2] = np.array(labels.shape[1:]) // 2
    ignored = labels == IGNORED
    structures = (labels != 0) & ~ignored
    labelled = np.flatnonzero(structures.any(axis=(1, 2)))
    for index in labelled:
        pixels = np.flatnonzero(structures[index])
        classes = labels[index].ravel()[pixels]
        weights = np.cumsum(1 / np.bincount(classes)[classes])
        quantiles = (np.arange(ANCHORS_PER_SLICE) + 0.5) / ANCHORS_PER_SLICE
        chosen = np.searchsorted(weights, quantiles * weights[-1])
        places = np.unravel_index(pixels[chosen], labels.shape[1:])
        marks[index] = np.column_stack([*places, classes[chosen]])
    if len(labelled):
        nearest = labelled[np.abs(np.arange(len(labels))[:, None] - labelled).argmin(axis=1)]
        marks[..., :2] = marks[nearest, :, :2]
    marks[ignored.all(axis=(1, 2)), :, 2] = IGNORED
    return marks
