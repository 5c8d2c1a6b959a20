"""A validated run: its data, its length and the folder that its key points to."""

import math
from dataclasses import dataclass
from functools import cached_property

from segexp.data.dataset import Dataset, open_dataset
from segexp.errors import UserError
from segexp.models.build import build_network, training_flops_per_patch
from segexp.models.network import Network
from segexp.models.pretraining.finetuning import load_whole, source_outputs
from segexp.models.pretraining.transfer import Pretrained, transfer
from segexp.models.unet import UNet
from segexp.plugins import explaining_failures, is_plugin
from segexp.records.folders import RunFolder
from segexp.records.formats import Fingerprint
from segexp.runs.fingerprint import segmentation_fingerprint, segmentation_folder
from segexp.runs.leaks import learned_from, refuse_leak
from segexp.runs.transfer.finetuning import gentle, inherited_dataset, inherited_spec
from segexp.runs.transfer.weights import load_pretrained
from segexp.specs.train import OptimSpec, TrainSpec

MAX_BATCH_PIXELS = 2**25


@dataclass(frozen=True)
class Job:
    spec: TrainSpec
    dataset: Dataset

    def __post_init__(self) -> None:
        if self.spec.init.name == "finetune":
            object.__setattr__(self, "dataset", inherited_dataset(self.spec, self.dataset))
            object.__setattr__(self, "spec", inherited_spec(self.spec))

    @property
    def study(self) -> str:
        return self.spec.study or self.dataset.name

    @property
    def variant(self) -> str:
        return self.spec.variant or "default"

    @property
    def samples_per_step(self) -> int:
        return self.dataset.batch_size * self.spec.trainer.accumulate_grad_batches

    @cached_property
    def steps(self) -> int:
        trainer, dataset = self.spec.trainer, self.dataset
        if trainer.max_steps:
            return trainer.max_steps
        if trainer.max_pflop:
            network = build_network(self.spec, dataset.plan, self.spec.seed)
            flops = self.samples_per_step * training_flops_per_patch(network, dataset.plan)
            return max(math.floor(trainer.max_pflop * 1e15 / flops), 1)
        if trainer.max_epochs:
            return math.ceil(trainer.max_epochs * dataset.patches_per_epoch / self.samples_per_step)
        return dataset.default_steps

    @property
    def optim(self) -> OptimSpec:
        return (
            gentle(self.spec, self.steps) if self.spec.init.name == "finetune" else self.spec.optim
        )

    @property
    def unused_options(self) -> list[str]:
        return self.spec.unused_options()

    @cached_property
    def pretrained(self) -> Pretrained | None:
        return load_pretrained(self.spec)

    @property
    def train_scans(self) -> list[str]:
        """Hashes of the scans that the final weights have learned from, in pretraining too."""
        return learned_from(self.dataset, self.pretrained)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Taken once, so that it stays true of the run whatever is edited later."""
        return segmentation_fingerprint(self)

    @cached_property
    def folder(self) -> RunFolder:
        return segmentation_folder(self)

    def build_network(self) -> Network:
        """The network with the weights that training starts from."""
        network = build_network(self.spec, self.dataset.plan, self.spec.seed)
        start, plan = self.pretrained, self.dataset.plan
        if start and start.whole:
            classes = start.whole[1].class_names, plan.class_names
            load_whole(
                network, start.weights, *classes, sigmoid=self.spec.model.output == "sigmoid"
            )
        elif start:
            assert isinstance(network, UNet)
            transfer(start, network, self.spec, plan)
        return network

    def starting_point(self) -> str | None:
        """What `build_network` loads, in words."""
        if not (start := self.pretrained):
            return None
        if not start.whole:
            return f"Loaded the encoder of {start.source}. The decoder and heads start afresh."
        names = self.dataset.plan.class_names
        loaded = f"Loaded the whole network of {start.source}, with its preprocessing."
        if self.spec.model.is_foreign and names != start.whole[1].class_names:
            return f"{loaded} Its last layers may mix the classes, and must learn these anew."
        sources = source_outputs(start.whole[1].class_names, names)[1:]
        kept = [name for name, source in zip(names, sources, strict=True) if source]
        new = [name for name in names if name not in kept]
        return (
            f"{loaded} Outputs kept: {', '.join(kept) or 'none'}. "
            f"New: {', '.join(new) or 'none'}. Peak rate: {self.optim.lr:.3g}."
        )


def prepare(spec: TrainSpec, dataset: Dataset | None = None) -> Job:
    """Raise now whatever would stop the run later."""
    job = Job(spec, dataset or open_dataset(spec.data))
    spec = job.spec
    job.dataset.require("train")
    if spec.test:
        job.dataset.require("test")
    if spec.scoring.flips and not spec.augment.mirrors(job.dataset.plan):
        raise UserError("scoring.flips needs a run that trains with flips: augment.flips=always.")
    spec.trainer.require_even_shares(job.dataset.batch_size)
    if job.pretrained:
        refuse_leak(job.pretrained, job.dataset)
    _refuse_huge_batches(job)
    network = job.build_network()
    if spec.model.encoder or spec.has_plugins:
        with explaining_failures(f"The network fails on a {job.dataset.plan.patch_text} patch"):
            training_flops_per_patch(network, job.dataset.plan)
    if spec.callbacks.name != "none" or any(
        is_plugin(part.name) for part in (spec.loss, spec.optim, spec.augment)
    ):
        from segexp.runs.trial import try_out  # it imports Lightning

        try_out(job)
    return job


def _refuse_huge_batches(job: Job) -> None:
    plan = job.dataset.plan
    batch_size = job.dataset.batch_size // job.spec.trainer.world_size
    if batch_size * math.prod(plan.patch) > MAX_BATCH_PIXELS:
        raise UserError(
            f"A batch of {batch_size:,} patches of {plan.patch_text} is past the limit of "
            f"{MAX_BATCH_PIXELS:,} pixels a device. Lower data.batch_size or data.patch_size. "
            "trainer.accumulate_grad_batches makes one step of several batches."
        )
