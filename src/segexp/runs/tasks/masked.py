"""Pretraining an encoder by restoring hidden parts of a dataset's own scans."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from segexp.data.modules.unlabelled import UnlabelledDataModule
from segexp.models.build import training_flops_per_patch
from segexp.records.checkpoint import network_weights
from segexp.reporting.plots.restoration import PATCHES_DRAWN, draw_restoration
from segexp.reporting.plots.run import SYNTHETIC_NOTE
from segexp.runs.tasks.pretraining import PretrainingSummary, PretrainingTask
from segexp.runs.transfer.pretraining import MaskedJob
from segexp.seeds import forked_generators
from segexp.training.masked import MaskedModule


class MaskedTask(PretrainingTask):
    job: MaskedJob

    def build_module(self) -> MaskedModule:
        spec, network = self.job.spec, self.job.build_network()
        return MaskedModule(network, spec.optim, spec.mask, network.image)

    def build_data(self) -> UnlabelledDataModule:
        spec = self.job.spec
        return UnlabelledDataModule(
            self.job.scans, spec.augment, spec.seed, cuda_graphs=spec.trainer.graphed
        )

    def data_facts(self) -> dict[str, object]:
        return {"split": self.job.scans.split.name, "synthetic": self.job.synthetic}

    def encoder_facts(self, scores: Mapping[str, Any], images_seen: int) -> dict[str, Any]:
        scans = self.job.scans
        return {
            "restoration_error": scores["val_error"],
            "train_flops": images_seen * self._flops_per_patch,
            "plan": scans.plan,
            "train_scans": sorted(scans.training_identities()),
        }

    def summary_facts(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        patches = checkpoint["segexp"]["steps_done"] * self.job.samples_per_step
        return {"train_flops": patches * self._flops_per_patch}

    def draw(self, checkpoint: dict[str, Any], summary: PretrainingSummary) -> dict[str, Path]:
        if summary.status == "diverged":
            return {}
        module, plan = self.build_module().eval(), self.job.scans.plan
        module.network.load_state_dict(network_weights(checkpoint))
        batches = (batch["image"] for batch in self.build_data().val_dataloader())
        images = torch.cat(list(batches))[:PATCHES_DRAWN]
        with torch.no_grad(), forked_generators(0):
            restored, hidden = module(images)
        centre = plan.context * len(plan.intensity)
        draw_restoration(
            self.job.folder.figures,
            images[:, centre].numpy(),
            hidden[:, 0].bool().numpy(),
            restored[:, centre].numpy(),
            SYNTHETIC_NOTE if plan.synthetic else "",
        )
        return {}

    @cached_property
    def _flops_per_patch(self) -> float:
        return training_flops_per_patch(self.job.build_network(), self.job.scans.plan)
