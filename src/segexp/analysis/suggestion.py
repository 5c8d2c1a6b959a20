"""Which slimmer networks the measurements point to, and the sweep that would settle it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import yaml

from segexp.analysis.ablation import Ablation, Loss
from segexp.analysis.filters import WHOLE_LAYER, similarity
from segexp.analysis.gradients import Gradients
from segexp.analysis.subject import Subject
from segexp.models.anatomy import Layer
from segexp.models.build import build_network, count_parameters, training_flops_per_patch
from segexp.models.unet import UNet
from segexp.models.uniform import fixable_layers
from segexp.specs.network import InitSpec, ModelSpec
from segexp.training.callbacks.gradients import by_level

STARVED_SHARE = 0.01  # of the largest gradient-to-weight ratio of any level
UNIFORM_SIMILARITY = 0.8
_SHALLOWEST = 2  # with one level there is no U-Net


@dataclass(frozen=True)
class Candidate:
    changes: dict[str, Any]  # to `model`; the first is the one that it is about
    layers: str  # that it removes or fixes
    loss: Loss
    reasons: list[str]  # to think that it is as good; none if the parts are in use
    parameters_saved: int  # trainable ones
    flops_saved_share: float  # of a training step

    @property
    def name(self) -> str:
        return "model.{}={}".format(*next(iter(self.changes.items())))


@dataclass(frozen=True)
class Suggestion:
    depths: list[Candidate]  # from the mildest change to the boldest
    fixed: list[Candidate]
    obstacle: str = ""  # why there are no candidates

    @property
    def promising(self) -> list[Candidate]:
        """The boldest of each kind that has a reason."""
        kinds = ([one for one in kind if one.reasons] for kind in (self.depths, self.fixed))
        return [kind[-1] for kind in kinds if kind]

    @property
    def to_try(self) -> list[Candidate]:
        """Retraining can make up for a cut, so the mildest are worth a run in any case."""
        return self.promising or self.depths[:1] + self.fixed[:1]


def starved_levels(gradients: Gradients) -> set[int]:
    ratios = {level: flow.ratio for level, flow in by_level(gradients.flows).items()}
    return {level for level, r in ratios.items() if r <= STARVED_SHARE * max(ratios.values())}


def level_verdicts(gradients: Gradients, ablation: Ablation, margin: float) -> dict[int, str]:
    """`idle` costs no Dice when it is cut off; `dead` gets next to no gradient either."""
    if not ablation.is_telling:
        return {}
    starved = starved_levels(gradients)
    return {
        level: "in use" if loss.dice > margin else "dead" if level in starved else "idle"
        for level, loss in ablation.levels.items()
    }


def suggest(
    subject: Subject, gradients: Gradients, ablation: Ablation, margin: float
) -> Suggestion:
    network, spec = subject.segmenter.network, subject.segmenter.spec
    if not isinstance(network, UNet) or spec.model.encoder:
        owner = spec.model.encoder or spec.model.architecture
        return Suggestion([], [], f"The depth and layers of {owner} are not options.")
    if spec.init.name == "pretrained":
        return Suggestion([], [], "A slimmer encoder would not fit the run's pretrained weights.")
    if not ablation.is_telling:
        return Suggestion([], [], "This run has learned too little to show what it needs.")

    def candidate(
        changes: dict[str, Any], layers: list[Layer], loss: Loss, signs: Mapping[str, bool]
    ) -> Candidate:
        span = " to ".join(dict.fromkeys([layers[0].label, layers[-1].label]))
        signs = {"costs no Dice": loss.dice <= margin, **signs}
        reasons = [reason for reason, holds in signs.items() if holds]
        return Candidate(changes, span, loss, reasons, *_savings(subject, changes))

    convs = fixable_layers(network.encoder).values()
    fixable = [layer for layer in subject.layers if layer.module in convs]
    depths, fixed, starved = [], [], starved_levels(gradients)
    for depth in range(spec.model.depth - 1, _SHALLOWEST - 1, -1):
        dropped = [layer for layer in subject.layers if layer.level > depth]
        signs = {"gets little gradient": all(layer.level in starved for layer in dropped)}
        changes = _with_depth(spec.model, depth, sum(layer.level <= depth for layer in fixable))
        depths.append(candidate(changes, dropped, ablation.levels[depth + 1], signs))
    for count, loss in ablation.fixed.items():
        least = min(similarity(layer.module.weight, WHOLE_LAYER).value for layer in fixable[:count])
        signs = {"is nearly uniform already": least >= UNIFORM_SIMILARITY}
        fixed.append(candidate({"uniform_layers": count}, fixable[:count], loss, signs))
    obstacle = "" if depths or fixed else "This network has no level to spare or layer to fix."
    return Suggestion(depths, fixed, obstacle)


def confirming_sweep(subject: Subject, suggestion: Suggestion, margin: float) -> str:
    """A sweep file: the run as it is, with every one of its settings, against each candidate."""
    variants: dict[str, Any] = {"unchanged": {}} | {
        one.name.removeprefix("model.").replace("=", "_"): {"model": one.changes}
        for one in suggestion.to_try
    }
    settings = subject.segmenter.spec.model_dump(mode="json", exclude={"variant", "axes", "seed"})
    settings["data"] = subject.dataset.spec.model_dump(mode="json", exclude={"fold"})
    sweep = {
        "question": "Is a slimmer network as good?",
        "axes": {"slimming": variants},
        "seeds": [0, 1, 2],
        "folds": [0 if subject.summary.fold == "all" else subject.summary.fold],
        "margin": margin,
        "tune": "none",
        "budgets": [1],
        "fixed": settings | {"study": f"slimming-{subject.summary.key}"},
    }
    return yaml.safe_dump(sweep, sort_keys=False, allow_unicode=True)


def _with_depth(model: ModelSpec, depth: int, convs: int) -> dict[str, Any]:
    """The depth, and whatever else must shrink with it."""
    changes: dict[str, Any] = {"depth": depth}
    if isinstance(model.channels, tuple):
        changes["channels"] = list(model.channels[:depth])
    if model.uniform_layers > convs:
        changes["uniform_layers"] = convs
    return changes


def _savings(subject: Subject, changes: dict[str, Any]) -> tuple[int, float]:
    spec, plan = subject.segmenter.spec, subject.segmenter.plan
    model = ModelSpec.parse(spec.model.model_dump() | changes)
    slimmer = spec.model_copy(update={"model": model, "init": InitSpec(name="torch_default")})
    with torch.device("meta"):
        network = build_network(slimmer, plan, spec.seed)
    parameters = subject.summary.parameters.trainable - count_parameters(network)["trainable"]
    return parameters, 1 - training_flops_per_patch(network, plan) / subject.flops_per_patch
