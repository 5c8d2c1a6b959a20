"""Preprocessed slices on disk, shared by all runs.

Each case is one memory-mapped file named after its content and the settings, and renamed into
place when whole. So nothing goes stale, and builders that race or die do no harm.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from segexp.data.dataset import Dataset
from segexp.data.grid import Grid
from segexp.data.readers.base import Case
from segexp.data.scans import class_indices, in_threads
from segexp.data.survey import cache_folder, data_code_digest, survey_case
from segexp.errors import UserError
from segexp.files import digest, replacing

ANCHORS_PER_SLICE = 32


@dataclass(frozen=True)
class CachedCase:
    path: Path
    shape: tuple[int, ...]  # (slices, image channels and then the labels, rows, columns)
    anchors: np.ndarray  # (slices, ANCHORS_PER_SLICE, 2): places on or near a structure

    def read(self, *where: slice) -> np.ndarray:
        # Mapped only for the moment, so that a process does not grow with the dataset.
        with safe_open(self.path, "np") as file:
            return file.get_slice("slices")[where] if where else file.get_tensor("slices")


def cached_cases(dataset: Dataset, cases: Sequence[Case]) -> list[CachedCase]:
    unused = {"patch_size", "whole_slices", "context", "repeat_channels", "classes"}
    settings = dataset.plan.model_dump(exclude=unused), list(dataset.plan.classes)
    folder = cache_folder() / "slices" / digest(settings, data_code_digest(dataset.reader))

    def fetch(case: Case) -> CachedCase:
        survey = dataset.surveys[case]
        path = folder / f"{digest(survey.image_digest, survey.label_digest)}.safetensors"
        with suppress(OSError, SafetensorError):
            return _open(path)
        _build(dataset, case, path)
        return _open(path)

    return list(in_threads(fetch, cases))


def _open(path: Path) -> CachedCase:
    with safe_open(path, "np") as file:
        return CachedCase(
            path, tuple(file.get_slice("slices").get_shape()), file.get_tensor("anchors")
        )


def _build(dataset: Dataset, case: Case, path: Path) -> None:
    plan = dataset.plan
    image, label = (volume.sliced(plan.slice_axis) for volume in dataset.reader.read(case))
    if survey_case(dataset.reader, case) != dataset.surveys[case]:
        raise UserError(f"{case.images[0]} or its labels changed during the run. Start it again.")
    grid = Grid.of(image, plan)
    labels = grid.labels(class_indices(label.array[0], plan.classes), len(plan.classes) + 1)
    slices = torch.cat([grid.images(image, plan).half(), labels[:, None].half()], dim=1)
    with replacing(path, durable=False) as scratch:
        scratch.write_bytes(save({"slices": slices.numpy(), "anchors": _anchors(labels.numpy())}))


def _anchors(labels: np.ndarray) -> np.ndarray:
    """Pixels spread evenly over each slice's classes. An empty slice borrows the nearest one's."""
    anchors = np.full(
        (len(labels), ANCHORS_PER_SLICE, 2), np.array(labels.shape[1:]) // 2, np.int16
    )
    labelled = np.flatnonzero(labels.any(axis=(1, 2)))
    for index in labelled:
        pixels = np.flatnonzero(labels[index] != 0)
        classes = labels[index].ravel()[pixels]
        weights = np.cumsum(1 / np.bincount(classes)[classes])
        quantiles = (np.arange(ANCHORS_PER_SLICE) + 0.5) / ANCHORS_PER_SLICE
        chosen = pixels[np.searchsorted(weights, quantiles * weights[-1])]
        anchors[index] = np.column_stack(np.unravel_index(chosen, labels.shape[1:]))
    if len(labelled) == 0:
        return anchors
    return anchors[labelled[np.abs(np.arange(len(labels))[:, None] - labelled).argmin(axis=1)]]
