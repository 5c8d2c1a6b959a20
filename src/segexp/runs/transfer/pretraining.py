"""A validated pretraining run: its images, its length and its folder."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from segexp.data.dataset import Dataset, open_dataset
from segexp.data.photos.folders import PhotoSet, find_photos
from segexp.data.photos.shapes import generated_shapes
from segexp.errors import Problems
from segexp.files import digest
from segexp.inference.listing import find_scans
from segexp.models.build import geometry_of, refuse_tiny_input
from segexp.models.init import seeded
from segexp.models.pretraining.classifier import Classifier
from segexp.models.unet import UNet
from segexp.records.folders import RunFolder
from segexp.runs.fingerprint import pretraining_folder
from segexp.runs.transfer.unlabelled import without_labels
from segexp.seeds import derive_seed
from segexp.specs.pretrain import DEFAULT_EPOCHS, EncoderSpec, MaskedSpec, PretrainSpec

_DEFAULT_SIDES = (32, 128)


@dataclass(frozen=True)
class PretrainingJob(ABC):
    """Trains for a number of epochs, and keeps the encoders of some."""

    spec: EncoderSpec

    @property
    @abstractmethod
    def samples(self) -> int: ...

    @property
    @abstractmethod
    def batch_size(self) -> int: ...

    @property
    @abstractmethod
    def synthetic(self) -> bool: ...

    @abstractmethod
    def data_fingerprint(self) -> dict[str, Any]: ...

    @property
    def study(self) -> str:
        return self.spec.study or "pretrain"

    @property
    def variant(self) -> str:
        return self.spec.variant or "default"

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.spec.trainer.accumulate_grad_batches

    @property
    def steps_per_epoch(self) -> float:
        return self.samples / self.samples_per_step

    @property
    def steps(self) -> int:
        trainer = self.spec.trainer
        return trainer.max_steps or self._end_of(trainer.max_epochs or DEFAULT_EPOCHS)

    @cached_property
    def epoch_ends(self) -> dict[int, int]:
        """Each step after which a pass over the images is complete, and that pass's number."""
        epochs = self.steps * self.samples_per_step // self.samples
        return {self._end_of(epoch): epoch for epoch in range(epochs + 1)}

    @cached_property
    def kept_files(self) -> dict[int, str]:
        """By step. A run that stops within an epoch names its last file after the step too."""
        names = {
            step: f"epoch{epoch:03d}"
            for step, epoch in self.epoch_ends.items()
            if epoch in self.spec.keep_epochs or step == self.steps
        }
        names.setdefault(self.steps, f"epoch{max(self.epoch_ends.values()):03d}_step{self.steps}")
        return {step: f"{name}.safetensors" for step, name in names.items()}

    @cached_property
    def folder(self) -> RunFolder:
        return pretraining_folder(self)

    def _end_of(self, epoch: int) -> int:
        return math.ceil(epoch * self.samples / self.samples_per_step)


@dataclass(frozen=True)
class ClassificationJob(PretrainingJob):
    spec: PretrainSpec
    photos: PhotoSet

    @property
    def samples(self) -> int:
        return len(self.photos.train)

    @property
    def batch_size(self) -> int:
        return self.spec.data.batch_size

    @property
    def synthetic(self) -> bool:
        return not self.spec.data.root

    @cached_property
    def size(self) -> int:
        least, most = _DEFAULT_SIDES
        return self.spec.data.size or min(max(self.photos.train.usual_side(), least), most)

    def data_fingerprint(self) -> dict[str, Any]:
        return {
            "training_data": self.photos.train.digest,
            "validation_data": self.photos.val.digest,
        }

    def build_network(self) -> Classifier:
        return Classifier(self.spec, len(self.photos.classes), self.spec.seed)


@dataclass(frozen=True)
class MaskedJob(PretrainingJob):
    spec: MaskedSpec
    scans: Dataset  # without labels, and without the split's validation and test patients

    @cached_property
    def samples(self) -> int:
        return self.scans.patches_per_epoch

    @property
    def batch_size(self) -> int:
        return self.scans.batch_size

    @property
    def synthetic(self) -> bool:
        return self.scans.plan.synthetic

    def data_fingerprint(self) -> dict[str, Any]:
        plan = digest(self.scans.plan.recipe())
        return {"training_data": self.scans.content_digest("train"), "plan": plan}

    def build_network(self) -> UNet:
        """Its outputs are the input's channels again."""
        plain_head = self.spec.model.model_copy(update={"output": "softmax", "deep_supervision": 0})
        spec, channels = (
            self.spec.model_copy(update={"model": plain_head}),
            self.scans.plan.in_channels,
        )
        seed = derive_seed(spec.seed, "masked")  # or epoch 0 would be a run's own first weights
        with seeded(seed, "construction"):
            network = UNet(channels, channels, spec, seed=seed, **geometry_of(self.scans.plan))
        nn.init.zeros_(network.head.conv.weight)
        return network


def prepare(spec: PretrainSpec | MaskedSpec) -> PretrainingJob:
    if isinstance(spec, MaskedSpec):
        scans = _scans(spec)
        spec.trainer.require_even_shares(scans.batch_size)
        job: MaskedJob | ClassificationJob = MaskedJob(spec, scans)
        size, option = scans.plan.patch_size, "data.patch_size"
    else:
        root = Path(spec.data.root).expanduser() if spec.data.root else generated_shapes()
        job = ClassificationJob(spec, find_photos(root))
        size, option = (job.size, job.size), "data.size"
    refuse_tiny_input(job.build_network().encoder.geometry[-1].scale, size, option)
    return job


def _scans(spec: MaskedSpec) -> Dataset:
    dataset, more = open_dataset(spec.data), {}
    if spec.unlabelled:
        problems: list[str] = []
        folder, channels = Path(spec.unlabelled).expanduser(), len(dataset.plan.intensity)
        found = find_scans(folder, channels, Path(spec.output_dir), problems)
        if problems:
            raise Problems(problems)
        more = {scan.name: scan.files for scan in found}
    return without_labels(dataset, more)
