"""A finished run, with the data that it was trained and validated on."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from segexp.data.dataset import Dataset, open_dataset
from segexp.data.readers.base import Case
from segexp.errors import UserError
from segexp.evaluation.scoring import LabelledScan, read_scan
from segexp.files import digest
from segexp.inference.ensemble import find_runs
from segexp.inference.loading import load_run
from segexp.inference.segmenter import Segmenter
from segexp.models.anatomy import Layer, trace_layers
from segexp.models.build import training_flops_per_patch
from segexp.models.layers import is_image_filter
from segexp.records.folders import RunFolder
from segexp.records.formats import Summary

_GPU_SPEEDUP = 100


@dataclass(frozen=True)
class Subject:
    folder: RunFolder
    summary: Summary
    segmenter: Segmenter  # as the run was scored, with a fused copy of the network
    dataset: Dataset

    @property
    def title(self) -> str:
        return f"{self.summary.variant}, fold {self.summary.fold}, seed {self.summary.seed}"

    @cached_property
    def probed(self) -> Segmenter:
        """Predicts with `segmenter.network` itself, so that hooks and edits take effect.

        In half precision it rounds otherwise than `segmenter`, so compare it only with itself.
        """
        scoring = self.segmenter.scoring.model_copy(update={"flips": False})
        return Segmenter(self.segmenter.members, self.segmenter.hardware, scoring)

    @cached_property
    def layers(self) -> list[Layer]:
        """The convolutions, less those whose weights are computed, as by weight normalisation."""
        network, plan = self.segmenter.network, self.segmenter.plan
        if not any(map(is_image_filter, network.modules())):
            return []
        device = self.segmenter.hardware.device
        images = torch.zeros(1, plan.in_channels, *plan.patch_size, device=device)
        layers = trace_layers(network, images)
        return [layer for layer in layers if isinstance(layer.module.weight, torch.nn.Parameter)]

    @property
    def convolution_share(self) -> float:
        """Of the network's weights, leaving out biases and norms."""
        weights = (weight for weight in self.segmenter.network.parameters() if weight.ndim > 1)
        own = sum(layer.module.weight.numel() for layer in self.layers)
        return own / sum(weight.numel() for weight in weights)

    @cached_property
    def cases(self) -> list[Case]:
        """Validation cases, or training ones if none is held out. Every prefix is a fair sample
        that takes each patient once before any twice."""
        cases = self.dataset.cases("val") or self.dataset.cases("train")
        shuffled = sorted(cases, key=lambda case: digest(case.name))
        turns, taken = {}, Counter[str]()
        for case in shuffled:
            turns[case] = taken[case.patient]
            taken[case.patient] += 1
        return sorted(shuffled, key=turns.__getitem__)

    @cached_property
    def flops_per_patch(self) -> float:
        """Of training: forward and backward."""
        return training_flops_per_patch(self.segmenter.network, self.segmenter.plan)

    def read(self, case: Case) -> LabelledScan:
        return read_scan(self.dataset, case, self.segmenter.plan, check_intensities=False)

    def affordable(self, cpu_flops: float, flops_each: float, most: int) -> int:
        """How many pieces of work fit a budget. It counts FLOPs, so that reruns agree."""
        on_gpu = self.segmenter.hardware.device.type == "cuda"
        return int(np.clip(cpu_flops * (_GPU_SPEEDUP if on_gpu else 1) // flops_each, 1, most))


def open_subject(run: str, data_root: str | None, accelerator: str) -> Subject:
    if len(runs := find_runs([run])) > 1:
        raise UserError(f"{run} holds {len(runs)} runs. Name one, such as {runs[0]}.")
    if runs[0].is_file():
        raise UserError(f"{run} is a file. analyze needs a run's folder, which records its data.")
    segmenter = load_run(runs[0], accelerator=accelerator)
    segmenter.network.place(segmenter.hardware.device)
    folder, data = RunFolder(runs[0]), segmenter.spec.data
    summary = folder.read_summary()
    if data_root:
        data = data.model_copy(update={"root": str(Path(data_root).expanduser().absolute())})
    elif data.root and not Path(data.root).is_dir():
        raise UserError(f"The run's dataset is no longer in {data.root}. Give data.root=FOLDER.")
    dataset = open_dataset(data).split_as(summary.data).planned_as(segmenter.plan)
    found, recorded = dataset.record(), summary.data
    if (
        found.truth_digests["val"] != recorded.truth_digests["val"]
        or found.patients["train"] != recorded.patients["train"]
    ):
        raise UserError(
            f"{dataset.spec.root} does not hold the cases that {folder.path} was trained and "
            "validated on. Give that dataset as data.root=FOLDER."
        )
    return Subject(folder, summary, segmenter, dataset)
