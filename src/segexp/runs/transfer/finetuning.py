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
_WARMUP_STEPS = 50  # the optimiser's state starts empty, so its first steps are its largest


def inherited_spec(spec: TrainSpec) -> TrainSpec:
    source, _ = _source(spec)
    network = {name: getattr(source, name) for name in NetworkSpec.model_fields if name != "init"}
    options = (*_GRID, "spatial_dims", "normalization", "window_hu")
    inputs = {name: getattr(source.data, name) for name in options}
    return spec.model_copy(update=network | {"data": spec.data.model_copy(update=inputs)})


def inherited_dataset(spec: TrainSpec, dataset: Dataset) -> Dataset:
    (source, trained), own = _source(spec), dataset.plan
    if len(trained.intensity) != len(own.intensity):
        raise UserError(
            f"{spec.init.weights} takes {len(trained.intensity)} channels, and these scans have "
            f"{len(own.intensity)}. init=pretrained can adapt its encoder to them."
        )
    pairs = list(zip(trained.intensity, own.intensity, strict=True))
    if any(theirs.hounsfield != ours.hounsfield for theirs, ours in pairs):
        raise UserError(
            f"Either these scans or those of {spec.init.weights} are CT, and not both, so its "
            "normalisation does not fit. init=pretrained can adapt its encoder."
        )
    fields = {name: getattr(trained, name) for name in (*_GRID, "anisotropy")}
    if spec.data.patch_size is None:
        fields |= {"patch_size": trained.patch_size, "whole_slices": trained.whole_slices}
    elif own.spatial_dims != trained.spatial_dims:
        fields["patch_size"] = (*trained.patch_size[:-2], *own.patch_size[-2:])
    if spec.data.class_share is None and own.spatial_dims != trained.spatial_dims:
        fields["class_share"] = trained.class_share  # its default depends on the dimension
    # Scans are normalised as they were there, and `predict` accepts those like these.
    fields["intensity"] = tuple(t.model_copy(update={"bulks": o.bulks}) for t, o in pairs)
    plan = own.model_copy(update=fields)
    image = Geometry(trained.spatial_dims, trained.anisotropy, trained.patch_size)
    levels = image.levels(source.model.depth + (source.stem.name == "patch"))
    if not source.model.is_foreign and not suit(levels, plan):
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


def _value(part: object, key: str) -> object:
    for name in key.split("."):
        part = getattr(part, name, None)
    return part


def _source(spec: TrainSpec) -> tuple[TrainSpec, Plan]:
    pretrained = load_pretrained(spec)
    assert pretrained and pretrained.whole
    return pretrained.whole
