"""The options of `predict`, `evaluate` and `export`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from segexp.specs.base import Spec, Text
from segexp.specs.train import ScoringProtocol

_OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Location = Annotated[Text, Field(min_length=1)]  # an unset shell variable must not mean "here"
Runs = Annotated[tuple[Location, ...], _OneOrMany]


class SegmenterSpec(Spec):
    """What `predict` and `evaluate` have in common."""

    flips: bool | None = None
    """Average the predictions for mirrored inputs; by default as the run was scored."""
    largest_component: bool | None = None
    """true keeps one 3D component, and false all. By default as the run was scored."""
    check_intensities: bool = True
    """Refuse scans whose intensities are unlike the training scans'."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """auto, cpu or gpu."""


class _PredictionPaths(Spec):
    run: Runs = Field(min_length=1)
    """A run's folder, or an exported file. For an ensemble: [RUN,RUN], or a variant's folder."""
    input: Location
    """A scan (2D, 3D or a cine), a pattern with *, or a folder of scans or of patients."""
    output: Location
    """The folder to write to."""


class PredictSpec(SegmenterSpec, _PredictionPaths):
    probabilities: bool = False
    """Also write each class's probability."""
    uncertainty: bool = False
    """Also write each voxel's entropy, from 0 to 1."""
    overlays: bool = False
    """Also draw the labels over the scan, as PNG, below its reference where there is one."""
    truth: Location | None = None
    """With overlays: the references, if they do not lie where datasets keep them."""
    overwrite: bool = False
    """Replace files that segexp did not write, or that changed since. Never the inputs."""

    @model_validator(mode="after")
    def _truth_is_drawn(self) -> Self:
        if self.truth and not self.overlays:
            raise ValueError("truth= only adds to overlays=true. To score, use `segexp evaluate`.")
        return self


class _EvaluationSubjects(Spec):
    pred: Location | None = None
    """Any tool's label maps: a folder, one file, or a pattern with *."""
    truth: Location | None = None
    """Their references, paired by name."""
    subset: bool = False
    """With pred: leave out the references that have no prediction."""
    by_index: bool = False
    """With pred: pair voxels by their order in the files, for tools that write no geometry."""
    ignore_label: int | None = Field(None, ge=1, le=65535)
    """With pred: the references' id for voxels that nobody annotated."""
    classes: Annotated[tuple[Text, ...], _OneOrMany] = ()
    """What the references' ids mean: [rv,myo,lv] for 1, 2, 3; [6:liver,1:spleen]; acdc; synapse."""
    protocol: Annotated[tuple[ScoringProtocol, ...], _OneOrMany] | None = None
    """Also score as pooled, slicewise or transunet; a run takes all of scoring.protocols."""
    output: Location | None = None
    """The folder to write to; by default one inside the run or pred."""
    overwrite: bool = False
    """Replace files in output that segexp did not write, or that changed since."""
    run: Runs = ()
    """In place of pred and truth: a run, or an ensemble as in `predict`."""
    split: Literal["train", "val", "test", "all"] | None = None
    """With run: train, val, test or all; by default val, and all when data= is given."""


class EvaluateSpec(SegmenterSpec, _EvaluationSubjects):
    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if not (self.run or (self.pred and self.truth)):
            raise ValueError("Give run=RUN, or pred=FOLDER and truth=FOLDER.")
        if self.run:
            subject, others = "run", {"pred", "truth", "subset", "by_index", "ignore_label"}
        else:
            subject, others = "pred", {"split", *SegmenterSpec.model_fields}
        if idle := sorted(self.changed() & others):
            raise ValueError(f"'{idle[0]}' has no effect with {subject}=. Leave it out.")
        of_label_maps = ("pooled", "slicewise", "transunet")
        if self.pred and (idle := sorted(set(self.protocol or ()).difference(of_label_maps))):
            raise ValueError(f"protocol={idle[0]} needs run=. Choose {', '.join(of_label_maps)}.")
        return self


class ExportSpec(Spec):
    run: Location
    """The run's folder."""
    output: Location
    """The file to write: .ckpt for segexp, or .onnx for any runtime."""
    overwrite: bool = False
    """Replace that file even if segexp did not write it, or it changed since."""

    @model_validator(mode="after")
    def _known_format(self) -> Self:
        if not self.output.lower().endswith((".ckpt", ".onnx")):
            raise ValueError(f"output={self.output} must name a file that ends in .ckpt or .onnx.")
        return self
