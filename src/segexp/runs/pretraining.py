"""A validated pretraining run: its images, its length and its folder."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from segexp.data.photos.folders import PhotoSet, find_photos
from segexp.data.photos.shapes import generated_shapes
from segexp.errors import UserError
from segexp.models.pretraining.classifier import Classifier
from segexp.records.folders import RunFolder
from segexp.runs.fingerprint import classification_folder
from segexp.specs.pretrain import DEFAULT_EPOCHS, PretrainSpec

_DEFAULT_SIDES = (32, 128)


@dataclass(frozen=True)
class PretrainingJob:
    spec: PretrainSpec
    photos: PhotoSet

    @property
    def study(self) -> str:
        return self.spec.study or "pretrain"

    @property
    def variant(self) -> str:
        return self.spec.variant or "default"

    @property
    def synthetic(self) -> bool:
        return not self.spec.data.root

    @cached_property
    def size(self) -> int:
        least, most = _DEFAULT_SIDES
        return self.spec.data.size or min(max(self.photos.train.usual_side(), least), most)

    @property
    def samples_per_step(self) -> int:
        return self.spec.data.batch_size * self.spec.trainer.accumulate_grad_batches

    @property
    def steps_per_epoch(self) -> float:
        return len(self.photos.train) / self.samples_per_step

    @property
    def steps(self) -> int:
        trainer = self.spec.trainer
        return trainer.max_steps or self._end_of(trainer.max_epochs or DEFAULT_EPOCHS)

    @cached_property
    def epoch_ends(self) -> dict[int, int]:
        """Each step after which a pass over the images is complete, and that pass's number."""
        epochs = self.steps * self.samples_per_step // len(self.photos.train)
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
        return classification_folder(self)

    def build_network(self) -> Classifier:
        return Classifier(self.spec, len(self.photos.classes), self.spec.seed)

    def _end_of(self, epoch: int) -> int:
        return math.ceil(epoch * len(self.photos.train) / self.samples_per_step)


def prepare(spec: PretrainSpec) -> PretrainingJob:
    root = Path(spec.data.root).expanduser() if spec.data.root else generated_shapes()
    job = PretrainingJob(spec, find_photos(root))
    stride = job.build_network().encoder.strides[-1]
    if job.size <= stride:
        raise UserError(
            f"The encoder shrinks its input {stride} times, which leaves nothing of {job.size} "
            "pixels. Lower model.depth or raise data.size."
        )
    return job
