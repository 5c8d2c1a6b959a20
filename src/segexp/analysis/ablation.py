"""The Dice that a trained network loses when a part of it is taken away, with no retraining."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from segexp.analysis.subject import Subject
from segexp.data.grid import Grid
from segexp.data.readers.base import Case
from segexp.evaluation.scorecard import Scorecard
from segexp.evaluation.scoring import LabelledScan
from segexp.inference.segmenter import Segmenter
from segexp.metrics.summary import summarize
from segexp.models.anatomy import Layer
from segexp.models.laterals import NoLateral
from segexp.models.layers import Convolution
from segexp.models.unet import UNet
from segexp.models.uniform import UniformConv, box_sums, fixable_layers

_BUDGET_FLOPS = 4e12
_LEAST_DICE_FROM_IMAGE = 0.2
_THESIS_LAYERS = 4  # so many are always tried as fixed layers; more only while they cost nothing
_BELOW, _LATERAL = 0, 1  # a decoder level's arguments

Inlet = tuple[nn.Module, int]


@dataclass(frozen=True)
class Loss:
    dice: float
    standard_error: float  # over the cases


@dataclass(frozen=True)
class Ablation:
    cases: list[str]
    dice: float  # of the untouched network on them, as the run's own scoring gives it
    image: Loss  # with a blank input
    levels: dict[int, Loss]  # a level and all below it, cut off
    laterals: dict[int, Loss]
    layers: dict[Layer, Loss]  # each kernel made uniform
    fixed: dict[int, Loss]  # the first so many, one filter each

    @property
    def is_telling(self) -> bool:
        """In a network that hardly uses the image, every part looks idle."""
        return self.image.dice >= _LEAST_DICE_FROM_IMAGE


def ablate(subject: Subject, margin: float, case_count: int | None = None) -> Ablation:
    network = subject.segmenter.network
    below, lateral = _inlets(network)
    layers = [layer for layer in subject.layers if layer.is_spatial]
    layers = [layer for layer in layers if not isinstance(layer.module, UniformConv)]
    passes = 3 + len(below) + len(lateral) + len(layers) + _THESIS_LAYERS
    cases = subject.cases[: case_count or _affordable_cases(subject, passes)]
    scans = {case: subject.read(case) for case in cases}
    with _averaging([*below.values(), *lateral.values()]) as means:
        untouched, untouched_by_case = _scores(subject.probed, scans)

    def loss_with(change: AbstractContextManager) -> Loss:
        with change:
            dice, by_case = _scores(subject.probed, scans)
        return Loss(untouched - dice, (untouched_by_case - by_case).sem())

    return Ablation(
        [case.name for case in cases],
        _scores(subject.segmenter, scans)[0],
        loss_with(network.register_forward_pre_hook(lambda _, images: 0 * images[0])),
        {level: loss_with(_constant(inlet, means)) for level, inlet in below.items()},
        {level: loss_with(_constant(inlet, means)) for level, inlet in lateral.items()},
        {layer: loss_with(_uniform_kernels(layer.module)) for layer in layers},
        dict(_fixed_losses(subject, loss_with, margin)),
    )


def _fixed_losses(
    subject: Subject, loss_with: Callable[[AbstractContextManager], Loss], margin: float
) -> Iterator[tuple[int, Loss]]:
    network, model = subject.segmenter.network, subject.segmenter.spec.model
    if not isinstance(network, UNet) or model.encoder:
        return
    convs = list(fixable_layers(network.encoder).values())
    for count in range(model.uniform_layers + 1, len(convs) + 1):
        loss = loss_with(_one_filter_each(convs[model.uniform_layers : count]))
        yield count, loss
        if count >= _THESIS_LAYERS and not loss.dice <= margin:
            return


def _affordable_cases(subject: Subject, passes: int) -> int:
    plan, image = subject.segmenter.plan, subject.read(subject.cases[0]).image
    grid = Grid.of(image, plan)
    patches = grid.slices * math.prod(grid.final) / math.prod(plan.patch_size)
    if plan.spatial_dims == 3:
        patches *= 2**3  # windows overlap by half
    flops = passes * patches * subject.flops_per_patch / 3  # a forward pass is a third
    return subject.affordable(_BUDGET_FLOPS, flops, len(subject.cases))


def _scores(segmenter: Segmenter, scans: Mapping[Case, LabelledScan]) -> tuple[float, pd.Series]:
    """The mean Dice by the run's own rules, and each case's."""
    card = Scorecard.of(segmenter.plan, "val")
    by_case = [
        card.add(case, segmenter.predict_volume(scan.image), scan.truth, spacing_mm=None)
        for case, scan in scans.items()
    ]
    mean = summarize(card.rows).mean_dice
    return math.nan if mean is None else mean, pd.Series(by_case)


def _inlets(network: nn.Module) -> tuple[dict[int, Inlet], dict[int, Inlet]]:
    """By level: where its output enters the decoder above, and where its lateral map does."""
    below, lateral = {}, {}
    if isinstance(network, UNet):
        for level, stage in enumerate(reversed(network.decoder), start=1):
            below[level + 1] = (stage, _BELOW)
            if not isinstance(stage.lateral, NoLateral):
                lateral[level] = (stage, _LATERAL)
    return below, lateral


@contextmanager
def _averaging(inlets: Iterable[Inlet]) -> Iterator[dict[Inlet, list[Tensor]]]:
    """Gathers each sample's channel means."""
    means: dict[Inlet, list[Tensor]] = defaultdict(list)

    def watch(inlet: Inlet) -> Any:
        stage, place = inlet
        return stage.register_forward_pre_hook(
            lambda _, inputs: means[inlet].append(_spatial_mean(inputs[place].float()))
        )

    with ExitStack() as hooks:
        for inlet in inlets:
            hooks.enter_context(watch(inlet))
        yield means


def _constant(inlet: Inlet, means: dict[Inlet, list[Tensor]]) -> AbstractContextManager:
    """Zeros would also shift all that follows, so each channel keeps its usual value."""
    stage, place = inlet
    mean = torch.cat(means[inlet]).mean(0)

    def replace(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        constant = torch.empty_like(inputs[place]).copy_(mean)
        return (*inputs[:place], constant, *inputs[place + 1 :])

    return stage.register_forward_pre_hook(replace)


@contextmanager
def _uniform_kernels(conv: Convolution) -> Iterator[None]:
    weight, learned = conv.weight.data, conv.weight.data.clone()
    weight.copy_(_spatial_mean(learned))
    try:
        yield
    finally:
        weight.copy_(learned)


@contextmanager
def _one_filter_each(convs: Sequence[Convolution]) -> Iterator[None]:
    with ExitStack() as hooks:
        for conv in convs:
            hooks.enter_context(conv.register_forward_hook(_nearest_uniform_output))
        yield


def _nearest_uniform_output(conv: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A fixed uniform layer's output, with the gain and offset for each channel that best imitate
    the learned one. Training would find those, in the norm or the layer that follows."""
    total = inputs[0].float().sum(1, keepdim=True)
    box = box_sums(total, conv)
    box, voxels = box - box.mean(), (0, *range(2, box.ndim))
    gain = (output * box).mean(voxels, keepdim=True) / box.square().mean().clamp(min=1e-30)
    return torch.empty_like(output).copy_(gain * box + output.mean(voxels, keepdim=True))


def _spatial_mean(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)
