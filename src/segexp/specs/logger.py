"""Where a run is mirrored to."""

from typing import Literal, Self

from pydantic import model_validator

from segexp.specs.base import Spec, Text


class LoggerSpec(Spec):
    name: Literal["wandb", "csv", "tensorboard", "none"] = "wandb"
    project: Text | None = None
    """The W&B project; by default the one in W&B's own settings, or segexp."""
    entity: Text | None = None
    """The W&B team or user; by default the one in W&B's own settings."""
    offline: bool = False
    """Stay offline even with a key."""
    images: bool = False
    """Upload mask overlays. They show patient images."""
    cases: bool = False
    """Upload the per-case table. It names cases."""
    checkpoint: bool = False
    """Upload the final checkpoint as an artifact."""

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        if self.name in ("csv", "tensorboard") and (unused := sorted(self.changed() - {"name"})):
            raise ValueError(f"logger.{unused[0]} has no effect with logger={self.name}.")
        return self
