"""Giving a pretrained encoder's weights to a U-Net whose input may be of another kind.

The rule: at the first step, the encoder responds to a slice as it did, when it was trained, to the
same picture in its own channels and intensities. Between 2D and 3D, or flat and deep kernels, that
holds for a picture that is the same on every slice.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from segexp.errors import UserError
from segexp.models.encoders import build_encoder
from segexp.models.unet import UNet
from segexp.records.formats import Pretraining
from segexp.specs.data import Intensity, Plan
from segexp.specs.network import NetworkSpec
from segexp.specs.train import TrainSpec

# Of ImageNet's brightness, which runs from 0 to 1. A z-score stands for a picture with these.
GREY_MEAN, GREY_STD = 0.449, 0.226
_LAYERS_NAMED = 6


@dataclass(frozen=True)
class EncoderInput:
    """An encoder took `scale * picture + shift`, for pictures that run from 0 to 1.

    Both are (copies, image channels). Red, green and blue count as three copies of one channel.
    """

    scale: Tensor
    shift: Tensor
    context: int = 0
    intensity: tuple[Intensity, ...] = ()  # if the pictures were scans

    @staticmethod
    def of_photos(mean: tuple[float, ...], std: tuple[float, ...]) -> EncoderInput:
        scale = 1 / torch.tensor(std)[:, None]
        return EncoderInput(scale, -scale * torch.tensor(mean)[:, None])

    @staticmethod
    def of_scans(plan: Plan, weights: dict[str, Tensor]) -> EncoderInput:
        """`weights` are a run's, which rescaled its input too if it began from pretrained ones."""
        scale, shift = (
            weights.get(f"rescale.{name}", torch.full((plan.in_channels,), unchanged)).view(
                plan.repeat_channels, -1, len(plan.intensity)
            )[:, 0]
            for name, unchanged in (("scale", 1.0), ("shift", 0.0))
        )
        gain, offset = torch.tensor([_to_picture(one) for one in plan.intensity]).T
        return EncoderInput(
            scale / gain, shift - scale * offset / gain, plan.context, plan.intensity
        )


@dataclass(frozen=True)
class Pretrained:
    source: str  # as messages name it
    weights: dict[str, Tensor]
    choices: dict[str, Any]  # the `encoder_choices` that they were trained under
    takes: EncoderInput
    record: Pretraining = field(default_factory=Pretraining)
    whole: tuple[TrainSpec, Plan] | None = None  # a whole network's; `weights` are then all of it
    train_scans: frozenset[str] = frozenset()  # hashes of every scan that they have learned from


@torch.no_grad()
def transfer(pretrained: Pretrained, network: UNet, spec: NetworkSpec, plan: Plan) -> None:
    takes, weights = pretrained.takes, dict(pretrained.weights)
    copies = _mixing(takes.scale.shape[0], plan.repeat_channels)
    channels = _mixing(takes.scale.shape[1], len(plan.intensity))
    mixing = torch.kron(copies, torch.kron(_neighbours(takes.context, plan.context), channels))
    own = network.encoder.state_dict()
    if not torch.equal(mixing, torch.eye(plan.in_channels)):
        for name in _input_kernels(network):
            if name in weights and weights[name].shape[1:2] == mixing.shape[:1]:
                weights[name] = torch.einsum("os...,st->ot...", weights[name], mixing)
    for name in weights.keys() & own.keys():
        weights[name] = _as_deep_as(weights[name], own[name].shape)
    _refuse_misfit(pretrained, weights, own, spec.encoder_choices())
    network.encoder.load_state_dict(weights)

    scale, shift = (
        (copies / copies.sum(0)).T @ values @ (channels / channels.sum(0))
        for values in (takes.scale, takes.shift)
    )
    earlier = takes.intensity if len(takes.intensity) == len(plan.intensity) else ()
    pairs = zip(plan.intensity, earlier or plan.intensity, strict=True)
    gain, offset = torch.tensor([_to_picture(*pair) for pair in pairs]).T
    for name, values in (("scale", scale * gain), ("shift", scale * offset + shift)):
        buffer = network.rescale.get_buffer(name)
        buffer.copy_(values.repeat(1, 2 * plan.context + 1).view_as(buffer))


def _to_picture(intensity: Intensity, earlier: Intensity | None = None) -> tuple[float, float]:
    """The gain and offset that take normalised values to a picture, in the earlier CT window."""
    if intensity.method == "zscore":
        return GREY_STD, GREY_MEAN
    if intensity.window_hu and earlier and earlier.window_hu:
        (low, high), (earlier_low, earlier_high) = intensity.window_hu, earlier.window_hu
        width = earlier_high - earlier_low
        return (high - low) / width, (low - earlier_low) / width
    return 1.0, 0.0


def _mixing(before: int, now: int) -> Tensor:
    """Row i says what stands in for the former channel i: its counterpart, or the mean of all."""
    return torch.eye(now) if before == now else torch.full((before, now), 1 / now)


def _neighbours(before: int, now: int) -> Tensor:
    """The nearest slice stands in for each former one. New neighbours start with no weight."""
    return torch.eye(2 * now + 1)[torch.arange(-before, before + 1).clamp(-now, now) + now]


def _as_deep_as(weight: Tensor, shape: torch.Size) -> Tensor:
    """A kernel's sum over slices goes to the middle of the new one. Other misfits stay."""
    if weight.shape == shape or min(weight.ndim, len(shape)) < 3:
        return weight
    if weight.shape[0] == shape[0] == weight.numel() == shape.numel():  # a scale for each channel
        return weight.reshape(shape)
    if (weight.shape[:2], weight.shape[-2:]) != (shape[:2], shape[-2:]):
        return weight
    deep = weight.new_zeros(shape).view(*shape[:2], -1, *shape[-2:])
    middle = deep[:, :, (deep.shape[2] - 1) // 2 : deep.shape[2] // 2 + 1]
    middle += weight.reshape(*shape[:2], -1, *shape[-2:]).sum(2, keepdim=True) / middle.shape[2]
    return deep.view(shape)


def _input_kernels(network: UNet) -> list[str]:
    """Those that read the image are the ones that grow with it, whatever the encoder."""
    own = network.encoder.state_dict()
    with torch.random.fork_rng(devices=[]):
        wider = build_encoder(network.spec, network.in_channels + 1, network.image).state_dict()
    return [name for name, tensor in own.items() if wider[name].shape != tensor.shape]


def _refuse_misfit(
    pretrained: Pretrained,
    weights: dict[str, Tensor],
    own: dict[str, Tensor],
    choices: dict[str, Any],
) -> None:
    def shape(tensors: dict[str, Tensor], name: str) -> str:
        return "x".join(map(str, tensors[name].shape)) if name in tensors else "absent"

    layers: dict[str, str] = {}
    for name in own | weights:
        if (there := shape(weights, name)) != (here := shape(own, name)):
            layer = name.rpartition(".")[0]
            layers.setdefault(layer, f"{layer} ({there} there, {here} here)")
    # Pooling, activations and plain skips have no weights to differ in.
    settings = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in pretrained.choices.items()
        if choices.get(key) != value
    ]
    if not layers and not settings:
        return
    lines = [f"The weights in {pretrained.source} do not fit this encoder."]
    if layers:
        named = list(layers.values())[:_LAYERS_NAMED]
        more = f" and {len(layers) - len(named)} more" if len(layers) > len(named) else ""
        lines.append(f"Layers that differ: {', '.join(named)}{more}.")
    if settings:
        lines.append(f"They were trained with {' '.join(settings)}.")
    raise UserError("\n".join(lines))
