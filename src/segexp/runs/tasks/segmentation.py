"""Segmenting scans."""

import logging
import math
from collections.abc import Collection
from itertools import islice
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch import Tensor

from segexp.data.modules.segmentation import SegmentationDataModule
from segexp.hardware import Hardware
from segexp.models.build import training_cost
from segexp.models.init import start_heads_at
from segexp.plugins import is_plugin
from segexp.records.formats import Summary
from segexp.runs.job import Job
from segexp.runs.mirroring import mirror_scores
from segexp.runs.results import is_done, write_results
from segexp.runs.tasks.base import Task
from segexp.training.callbacks.gradients import GradientRecorder
from segexp.training.graph_strategy import unreplayable_code
from segexp.training.segmentation import SegmentationModule

log = logging.getLogger(__name__)

_PRIOR_BATCHES = 8
_SMALL_BATCH_PIXELS = 2**19  # counting would add a second to every run's start


class SegmentationTask(Task):
    job: Job

    def build_module(self) -> SegmentationModule:
        spec, network = self.job.spec, self.job.build_network()
        if (
            spec.init.heads == "prior"
            and spec.init.name != "finetune"
            and not spec.model.is_foreign
        ):
            batches = islice(self.build_data().batches_from(0), _PRIOR_BATCHES)
            shares = torch.cat([batch["target"].flatten(2).mean(2) for batch in batches]).mean(0)
            start_heads_at(network, shares)
        module = SegmentationModule(
            network, spec.loss, self.job.optim, spec.scoring.largest_component
        )
        module.follow(self.job.dataset.plan)
        return module

    def build_data(self) -> SegmentationDataModule:
        spec, trainer = self.job.spec, self.job.spec.trainer
        return SegmentationDataModule(
            self.job.dataset, spec.augment, spec.seed, trainer.validation_cases, trainer.graphed
        )

    def validation_steps(self) -> Collection[int]:
        count = self.job.spec.trainer.validations
        return {max(round(self.job.steps * (point + 1) / count), 1) for point in range(count)}

    def callbacks(self) -> list[pl.Callback]:
        plan = self.job.dataset.plan
        recorder = GradientRecorder(self.job.folder.gradients, (plan.in_channels, *plan.patch_size))
        return [recorder] if self.job.spec.trainer.record_gradients else []

    def activation_bytes(self) -> float:
        plan = self.job.dataset.plan
        patches = self.job.dataset.batch_size // self.job.spec.trainer.world_size
        if patches * math.prod(plan.patch_size) <= _SMALL_BATCH_PIXELS:
            return 0
        return patches * training_cost(self.job.build_network(), plan).activation_bytes

    def starting_point(self) -> str | None:
        return self.job.starting_point()

    def obstacle_to_graph(self, module: SegmentationModule) -> str | None:
        spec, plan = self.job.spec, self.job.dataset.plan
        if not (spec.has_plugins or is_plugin(spec.loss.name)):
            return None

        def blank_batch(device: torch.device | str) -> dict[str, Tensor]:
            images = torch.zeros(2, plan.in_channels, *plan.patch_size, device=device)
            targets = torch.zeros(2, len(plan.classes) + 1, *plan.patch_size, device=device)
            return {"image": images, "label": targets, "target": targets}

        fault = unreplayable_code(module, lambda copy: copy.batch_loss(blank_batch("meta")))
        return fault and f"its network or loss {fault}"

    def checkpoint_record(self) -> dict[str, Any]:
        return {"train_scans": self.job.train_scans}

    def data_facts(self) -> dict[str, object]:
        dataset = self.job.dataset
        return {"split": dataset.split.name, "synthetic": dataset.plan.synthetic}

    def finished_summary(self) -> Summary | None:
        if not is_done(self.job):
            return None
        if self.job.spec.trainer.record_gradients and not self.job.folder.gradients.exists():
            log.warning("It recorded no gradients. To train it again, give another output_dir.")
        return self.job.folder.read_summary()

    def write_results(self, hardware: Hardware, logger: Logger | None) -> Summary:
        summary = write_results(self.job, hardware)
        mirror_scores(logger, self.job.folder, summary)
        return summary
