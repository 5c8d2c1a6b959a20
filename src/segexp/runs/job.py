"""A validated run: its data, its length and the folder that its key points to."""

import math
from dataclasses import dataclass
from functools import cached_property

from segexp.data.dataset import Dataset, open_dataset
from segexp.data.readers.base import Case
from segexp.errors import UserError
from segexp.files import digest
from segexp.models.build import build_network, training_flops_per_slice
from segexp.models.network import Network
from segexp.models.pretraining.transfer import Pretrained, transfer
from segexp.models.unet import UNet
from segexp.plugins import is_plugin
from segexp.records.folders import RunFolder
from segexp.runs.fingerprint import part_names, segmentation_folder
from segexp.runs.leaks import learned_from, refuse_leak
from segexp.runs.pretrained import load_pretrained
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec


@dataclass(frozen=True)
class Job:
    spec: TrainSpec
    dataset: Dataset

    @property
    def study(self) -> str:
        return self.spec.study or self.spec.data.name

    @property
    def variant(self) -> str:
        return self.spec.variant or "default"

    @cached_property
    def steps(self) -> int:
        trainer, dataset = self.spec.trainer, self.dataset
        if trainer.max_epochs and not trainer.max_steps:
            return math.ceil(trainer.max_epochs * dataset.slice_count("train") / dataset.batch_size)
        return trainer.max_steps or dataset.reader.default_steps

    @property
    def watched_cases(self) -> list[Case]:
        """The few that are predicted during training; training cases if none is held out."""
        cases = self.dataset.cases("val") or self.dataset.cases("train")
        shuffled = sorted(cases, key=lambda case: digest(case.name))
        return shuffled[: self.spec.trainer.validation_cases]

    @cached_property
    def pretrained(self) -> Pretrained | None:
        return load_pretrained(self.spec)

    @property
    def train_scans(self) -> list[str]:
        """Hashes of the scans that the final weights have learned from, in pretraining too."""
        return learned_from(self.dataset, self.pretrained)

    @cached_property
    def folder(self) -> RunFolder:
        return segmentation_folder(self)

    def build_network(self) -> Network:
        """The network with the weights that training starts from."""
        network = build_network(self.spec, self.dataset.plan, self.spec.seed)
        if self.pretrained:
            assert isinstance(network, UNet)
            transfer(self.pretrained, network, self.spec, self.dataset.plan)
        return network


def prepare(spec: TrainSpec, dataset: Dataset | None = None) -> Job:
    """Raise now whatever would stop the run later."""
    job = Job(spec, dataset or open_dataset(spec.data))
    job.dataset.require("train")
    if spec.test:
        job.dataset.require("test")
    if spec.scoring.flips and not spec.augment.mirrors(job.dataset.plan):
        raise UserError("scoring.flips needs a run that trains with flips: augment.flips=always.")
    spec.trainer.require_even_shares(job.dataset.batch_size)
    if job.pretrained:
        refuse_leak(job.pretrained, job.dataset)
    network = job.build_network()
    if spec.model.encoder or any(map(is_plugin, part_names(spec))):
        _try_out(network, job.dataset.plan)
    return job


def _try_out(network: Network, plan: Plan) -> None:
    """Others' code may not fit the patch, or may read values, which a CUDA graph cannot."""
    try:
        training_flops_per_slice(network, plan)
    except RuntimeError as error:
        raise UserError(
            "The network fails on a blank {} x {} patch: {}".format(
                *plan.patch_size, str(error).partition("\n")[0]
            )
        ) from error
