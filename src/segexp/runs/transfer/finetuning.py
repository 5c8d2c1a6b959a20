"""`init=finetune`: a run takes over another's whole network, and the input that it expects."""

from collections.abc import Set

from segexp.data.dataset import Dataset
from segexp.errors import UserError
from segexp.runs.transfer.weights import load_pretrained
from segexp.specs.data import Plan
from segexp.specs.geometry import Geometry, suit
from segexp.specs.network import NetworkSpec
from segexp.specs.train import OptimSpec, TrainSpec

# The options, and the plan's fields of the same names, that decide what the network is given.
_GRID = (
    *("spacing_mm", "slice_spacing_mm", "resize", "crop"),
    *("context", "context_mm", "repeat_channels"),
)
_SHAPED_BY_THE_PLAN = ("unet", "dynunet")  # other networks pool alike whatever the patch
_WARMUP_STEPS = 50  # the optimiser's state starts empty, so its first steps are its largest


def inherited_spec(spec: TrainSpec) -> TrainSpec:
    source, _ = _source(spec)
    network = {name: getattr(source, name) for name in NetworkSpec.model_fields if name != "init"}
    options = (*_GRID, "spatial_dims", "normalization", "window_hu")
    inputs = {name: getattr(source.data, name) for name in options}
    inputs["slice_axis"] = spec.data.slice_axis or source.data.slice_axis
    return spec.model_copy(update=network | {"data": spec.data.model_copy(update=inputs)})


def inherited_dataset(spec: TrainSpec, dataset: Dataset) -> Dataset:
    (source, trained), own = _source(spec), dataset.plan
    _refuse_unsuited(spec.init.weights, trained, dataset)
    fields = {name: getattr(trained, name) for name in (*_GRID, "anisotropy")}
    fields["slice_axis"] = spec.data.slice_axis or source.data.slice_axis or own.slice_axis
    if spec.data.patch_size is None:
        fields |= {"patch_size": trained.patch_size, "whole_slices": trained.whole_slices}
    elif own.spatial_dims != trained.spatial_dims:
        fields["patch_size"] = (*trained.patch_size[:-2], *own.patch_size[-2:])
    if spec.data.class_share is None and own.spatial_dims != trained.spatial_dims:
        fields["class_share"] = trained.class_share  # its default depends on the dimension
    pairs = zip(trained.intensity, own.intensity, strict=True)
    # Scans are normalised as they were there, and `predict` accepts those like these.
    fields["intensity"] = tuple(t.model_copy(update={"bulks": o.bulks}) for t, o in pairs)
    plan = own.model_copy(update=fields)
    image = Geometry(trained.spatial_dims, trained.anisotropy, trained.patch_size)
    levels = image.levels(source.model.depth + (source.stem.name == "patch"))
    if source.model.architecture in _SHAPED_BY_THE_PLAN and not suit(levels, plan):
        raise UserError(
            f"With this data.patch_size the network would pool along other axes than "
            f"{spec.init.weights} does. Leave it out, or stay near {list(trained.patch_size)}."
        )
    return dataset.planned_as(plan)


def gentle(spec: TrainSpec, steps: int) -> OptimSpec:
    warmup = max(spec.optim.warmup, min(_WARMUP_STEPS / steps, 0.5))
    return spec.optim.model_copy(
        update={"lr": spec.optim.lr * spec.init.lr_scale, "warmup": warmup}
    )


def refuse_overruled(spec: TrainSpec, typed: Set[str]) -> None:
    """A typed choice that the trained network would replace is a mistake."""
    inherited = inherited_spec(spec)
    for key in sorted(typed - {"data"}):
        if _value(spec, key) != _value(inherited, key):
            raise UserError(
                f"'{key}' has no effect with init=finetune, which takes it from "
                f"{spec.init.weights}. Leave it out."
            )


def _refuse_unsuited(weights: str | None, trained: Plan, dataset: Dataset) -> None:
    own, surveys = dataset.plan, dataset.surveys.values()
    if len(trained.intensity) != len(own.intensity):
        raise UserError(
            f"{weights} takes {len(trained.intensity)} channels, and these scans have "
            f"{len(own.intensity)}. init=pretrained can adapt its encoder to them."
        )
    pairs = zip(trained.intensity, own.intensity, strict=True)
    if any(theirs.hounsfield != ours.hounsfield for theirs, ours in pairs):
        raise UserError(
            f"Either these scans or those of {weights} are CT, and not both, so its "
            "normalisation does not fit. init=pretrained can adapt its encoder."
        )
    if trained.needs_spacing and not any(survey.spacing_mm for survey in surveys):
        raise UserError(
            f"{weights} takes scans at a scale in millimetres, and these files hold no spacing. "
            "Give it the original scans, or take its encoder alone with init=pretrained."
        )
    if trained.spatial_dims < own.spatial_dims:
        raise UserError(
            f"{weights} is a 2D network, and init=finetune keeps it so. init=pretrained can start "
            "a 3D one from its encoder."
        )
    if trained.spatial_dims == 3 and all(1 in survey.shape for survey in surveys):
        raise UserError(
            f"{weights} is a 3D network, and these images have one slice each. init=pretrained "
            "can start a 2D one from its encoder."
        )


def _value(part: object, key: str) -> object:
    for name in key.split("."):
        part = getattr(part, name, None)
    return part


def _source(spec: TrainSpec) -> tuple[TrainSpec, Plan]:
    pretrained = load_pretrained(spec)
    assert pretrained and pretrained.whole
    return pretrained.whole
