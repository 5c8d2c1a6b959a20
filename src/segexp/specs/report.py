"""The options of `report` and `dashboard`."""

from typing import Literal

from pydantic import PositiveFloat

from segexp.specs.base import Spec, Text


class ReportSpec(Spec):
    study: Text
    """The study's folder."""
    split: Literal["val", "test"] = "val"
    """val, or test for runs that were scored with test=true."""
    baseline: Text | None = None
    """The variant to compare with; by default the sweep's, or else the first to finish."""
    metric: Literal["dice", "iou", "nsd", "hd_mm", "hd95_mm", "assd_mm"] = "dice"
    """What the verdicts are about: dice, iou, nsd, hd_mm, hd95_mm or assd_mm."""
    margin: PositiveFloat | None = None
    """Smaller differences count as equivalent; by default the sweep's, 0.01, or 1 for mm."""
    anonymous: bool = False
    """Leave out patient images and case names, so that the report can be published."""
    output: Text | None = None
    """The folder to write; by default `report` inside the study."""


class DashboardSpec(Spec):
    study: Text
    """The study's folder."""
    project: Text | None = None
    """The W&B project that the runs logged to; by default WANDB_PROJECT, or segexp."""
    entity: Text | None = None
    """The W&B team or user; by default WANDB_ENTITY."""
    dry_run: bool = False
    """Build the workspace and list its panels, without a key or a network."""
