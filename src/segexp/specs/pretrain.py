"""Everything that describes one pretraining run."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from segexp.specs.augment import AugmentSpec
from segexp.specs.base import AxisValue, Spec, Text
from segexp.specs.data import DataSpec, Pixels
from segexp.specs.train import JobSpec

DEFAULT_EPOCHS = 10
# Options that the shared groups bring along, and that pretraining has no use for.
SEGMENTATION_ONLY = (
    *("model.output", "model.deep_supervision"),
    *("data.foreground_share", "data.rare_share", "data.class_share"),
    *(
        "init.heads",
        "init.lr_scale",
        "init.weights",
        "init.decoder",
        "init.freeze",
        "init.encoder_lr_scale",
    ),
    *(
        "trainer.max_pflop",
        "trainer.validations",
        "trainer.validation_cases",
        "trainer.record_gradients",
    ),
    *("logger.images", "logger.cases"),
)
NOT_FOR_CLASSIFIERS = (
    *SEGMENTATION_ONLY,
    *("upsampling", "lateral", "skip.decoder", "model.decoder", "model.flat_levels"),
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


class EncoderSpec(JobSpec):
    """What the tasks of `pretrain` have in common."""

    keep_epochs: tuple[NonNegativeInt, ...] = (0, 1, 2, 5, 10, 20, 50, 100, 150, 200, 250, 300)
    """The epochs whose encoder is kept, besides the last."""
    axes: dict[str, AxisValue] = {}

    @model_validator(mode="after")
    def _can_be_pretrained(self) -> Self:
        if self.model.architecture != "unet":
            raise ValueError(f"pretrain trains U-Net encoders, and not {self.model.architecture}.")
        if self.init.weights:
            raise ValueError(
                f"pretrain starts from random weights. Leave out init={self.init.name}."
            )
        return self


class PretrainSpec(EncoderSpec):
    task: Literal["classification"] = "classification"
    """Classify photographs; or `masked`, to restore hidden parts of a dataset's own scans."""
    data: PhotoSpec = PhotoSpec()
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""

    @field_validator("data", mode="before")
    @classmethod
    def _photographs_are_flat(cls, data: object) -> object:
        if isinstance(data, dict) and "spatial_dims" in data:
            raise ValueError(
                "Photographs are 2D. Pretrain model=unet, whose encoder model=unet3d takes too, "
                "or use task=masked."
            )
        return data

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        self.trainer.require_even_shares(self.data.batch_size)
        return self


class MaskSpec(Spec):
    share: float = Field(0.6, gt=0, lt=1)
    """The share of each patch that is hidden."""
    block: int = Field(8, ge=1, le=64)
    """The side of the squares or cubes that are hidden, in pixels."""


class MaskedSpec(EncoderSpec):
    task: Literal["masked"] = "masked"
    data: DataSpec = DataSpec()
    unlabelled: Text | None = None
    """A folder of more scans, which have no labels."""
    augment: AugmentSpec = AugmentSpec()
    mask: MaskSpec = MaskSpec()
