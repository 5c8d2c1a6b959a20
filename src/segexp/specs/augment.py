"""How training patches are varied."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
)

from segexp.specs.base import Part, Share, built_in_or_plugin
from segexp.specs.data import Plan


class AugmentSpec(Part):
    """Ranges are symmetric about no change; factors such as `zoom` run from 1/x to x."""

    name: Annotated[str, built_in_or_plugin("augment.name", "none")] = "none"
    """A step of your own, as `package.module:Class`, which follows the others."""
    flips: Literal["never", "safe", "always"] = "never"
    """`safe` mirrors only datasets known to have no left and right twins."""
    quarter_turns: bool = False
    """Rotate by multiples of 90 degrees."""
    rotation_degrees: float = Field(0.0, ge=0, le=180)
    """Largest free rotation."""
    turn_or_rotate: bool = False
    """As in Swin-Unet: turn and mirror half the samples, rotate a quarter, and leave the rest."""
    zoom: float = Field(1.0, ge=1, le=2)
    """Largest zoom factor."""
    slice_zoom: float = Field(1.0, ge=1, le=2)
    """Largest zoom factor across the slices, in 3D or among neighbouring slices."""
    stretch: float = Field(1.0, ge=1, le=2)
    """Largest change of aspect ratio."""
    elastic: float = Field(0.0, ge=0, le=0.2)
    """Largest smooth displacement, as a share of the patch."""
    gamma: float = Field(1.0, ge=1)
    """Largest gamma exponent."""
    contrast: float = Field(1.0, ge=1)
    """Largest intensity gain."""
    brightness: NonNegativeFloat = 0.0
    """Largest intensity offset, as a share of an image's spread."""
    noise: NonNegativeFloat = 0.0
    """Largest added noise, likewise, for a third of the samples."""
    blur: Share = 0.0
    """The share of samples that are blurred."""
    low_resolution: Share = 0.0
    """The share of samples that lose half their resolution."""
    reverse_slices: bool = False
    """Reverse the order of the slices, or of the neighbouring ones, for half the samples."""
    soft_labels: bool = False
    """Interpolate labels like the image, where otherwise the nearest is taken."""

    def mirrors(self, plan: Plan) -> bool:
        return self.flips == "always" or (self.flips == "safe" and plan.cardiac)
