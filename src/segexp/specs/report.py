"""The options of `report` and `dashboard`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, model_validator

from segexp.specs.base import Spec, Text

Texts = Annotated[tuple[Text, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class ReportSpec(Spec):
    study: Text | tuple[Text, ...]
    """The study's folder or its name in outputs; or [A,B] for one answer over several datasets."""
    split: Literal["val", "test"] = "val"
    """val, or test for runs that were scored with test=true."""
    baseline: Text | None = None
    """The variant to compare with; by default the sweep's, or else the first to finish."""
    metric: Literal[
        "dice", "iou", "nsd", "hd_mm", "hd95_mm", "assd_mm", "hd_px", "hd95_px", "assd_px"
    ] = "dice"
    """What the verdicts are about: dice, iou, nsd, hd_mm, hd95_mm or assd_mm; _px for pictures."""
    margin: PositiveFloat | None = None
    """Smaller differences count as equivalent; by default the sweep's, 0.01, or 1 for distances."""
    external: Texts = ()
    """Other tools' label maps as rows: [NAME:FOLDER,...]."""
    names: Text | tuple[Text, ...] = ()
    """Display names of variants, choices, datasets and classes: [NAME:SHOWN,...] or a YAML file."""
    data_root: Text | None = None
    """Where the dataset is now, if it has moved. external= and the figure of slices read it."""
    anonymous: bool = False
    """Leave out patient images, case names and commands, so that the report can be published."""
    output: Text | None = None
    """The folder to write; by default `report` inside the study."""
    overwrite: bool = False
    """Replace files in output that segexp did not write, or that changed since."""

    @property
    def studies(self) -> tuple[str, ...]:
        return (self.study,) if isinstance(self.study, str) else self.study

    def external_folders(self, dataset: str) -> list[tuple[str, Path]]:
        """With several studies, each folder has a subfolder for each dataset."""
        entries = (entry.partition(":") for entry in self.external)
        subfolder = dataset if len(self.studies) > 1 else ""
        return [(name, Path(folder).expanduser() / subfolder) for name, _, folder in entries]

    @model_validator(mode="after")
    def _lists_are_usable(self) -> Self:
        if not self.studies:
            raise ValueError("study=[] names no study.")
        if self.data_root and len(self.studies) > 1:
            raise ValueError("data_root is for one study. Report each alone.")
        for entry in self.external:
            if not all(entry.partition(":")):
                raise ValueError(f"external needs NAME:FOLDER, as in nnU-Net:preds, not '{entry}'.")
        return self


class DashboardSpec(Spec):
    study: Text
    """The study's folder, or its name in outputs."""
    project: Text | None = None
    """The W&B project that the runs logged to; by default WANDB_PROJECT, or segexp."""
    entity: Text | None = None
    """The W&B team or user; by default WANDB_ENTITY."""
    dry_run: bool = False
    """Build the workspace and list its panels, without a key or a network."""
