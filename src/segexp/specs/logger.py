"""Where a run is mirrored to."""

from typing import Literal

from segexp.specs.base import Spec, Text


class LoggerSpec(Spec):
    name: Literal["wandb", "none"] = "wandb"
    project: Text = "segexp"
    """The W&B project."""
    entity: Text | None = None
    """The W&B team or user."""
    offline: bool = False
    """Stay offline even with a key."""
    images: bool = False
    """Upload mask overlays. They show patient images."""
    cases: bool = False
    """Upload the per-case table. It names cases."""
    checkpoint: bool = False
    """Upload the final checkpoint as an artifact."""
