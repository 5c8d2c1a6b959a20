"""The options of `analyze`."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from segexp.specs.base import Spec, Text


class AnalyzeSpec(Spec):
    run: Text
    """The run's folder."""
    other: Text | None = None
    """A second run on the same data, to set beside the first."""
    data_root: Text | None = Field(None, alias="data.root")
    """The dataset's folder, if it has moved since training."""
    case: Text | None = None
    """The case whose feature maps are drawn; by default a validation case."""
    slice: NonNegativeInt | None = None
    """Its slice, counted from 0; by default the one with the most labelled pixels."""
    cases: PositiveInt | None = None
    """Validation cases to measure lost Dice on; by default as many as are quick to predict."""
    batches: int | None = Field(None, ge=1, le=1000)
    """Training batches to take gradients from; by default up to 8, as is quick."""
    margin: float = Field(0.01, gt=0, lt=1)
    """A smaller loss of Dice counts as none."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """auto, cpu or gpu."""
    output: Text | None = None
    """The folder to write; by default `analysis` inside the run."""
    overwrite: bool = False
    """Replace files in output that segexp did not write, or that changed since."""
