"""Everything that describes one pretraining run."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from segexp.specs.base import AxisValue, Spec, Text
from segexp.specs.data import Pixels
from segexp.specs.train import JobSpec

DEFAULT_EPOCHS = 10
# Options that the shared groups bring along, and that a classifier has no use for.
SEGMENTATION_ONLY = (
    *("upsampling", "lateral", "skip.decoder", "model.output", "model.deep_supervision"),
    *("init.heads", "init.weights", "init.decoder", "init.freeze", "init.encoder_lr_scale"),
    *(
        "trainer.max_pflop",
        "trainer.validations",
        "trainer.validation_cases",
        "trainer.record_gradients",
    ),
    *("logger.images", "logger.cases"),
)


class PhotoSpec(Spec):
    root: Text | None = None
    """A folder with train/CLASS/ and val/CLASS/; without one, a small generated set."""
    size: Pixels | None = None
    """The side of the square input; by default the images' usual shorter side, at most 128."""
    batch_size: int = Field(64, ge=2)
    """Images per step, over all devices."""
    smallest_crop: float = Field(0.35, gt=0, le=1)
    """The least share of an image's area that a random crop covers."""
    workers: NonNegativeInt | None = None
    """Loading processes per device; by default one for a CPU, and the spare cores for a GPU."""


class PretrainSpec(JobSpec):
    data: PhotoSpec = PhotoSpec()
    keep_epochs: tuple[NonNegativeInt, ...] = (0, 1, 2, 5, 10, 20, 50, 100, 150, 200, 250, 300)
    """The epochs whose encoder is kept, besides the last."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""
    axes: dict[str, AxisValue] = {}

    @model_validator(mode="after")
    def _can_be_pretrained(self) -> Self:
        if self.model.architecture != "unet":
            raise ValueError(f"pretrain trains U-Net encoders, and not {self.model.architecture}.")
        if self.init.name == "pretrained":
            raise ValueError("pretrain starts from random weights. Leave out init=pretrained.")
        self.trainer.require_even_shares(self.data.batch_size)
        return self
