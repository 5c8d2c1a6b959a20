"""Any network's convolutions, in the order that they run, each placed on its level."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from segexp.models.layers import Convolution, convolutions, is_image_filter
from segexp.models.sampling import Upsampling
from segexp.models.unet import UNet


@dataclass(frozen=True)
class Layer:
    label: str  # L1, L2, ... as in Charmchi's Table 4.1, and U1, U2, ... for those that upsample
    name: str  # in the network
    level: int  # that it writes to; 1 is the finest
    side: Literal["encoder", "decoder"]  # the bottom level counts as encoder
    module: Convolution

    @property
    def in_plane_kernels(self) -> Tensor:
        """(out, in, rows, columns): in 3D, how it filters what is the same on every slice."""
        weight = self.module.weight
        return weight.sum(2) if weight.ndim == 5 else weight

    @property
    def is_spatial(self) -> bool:
        """Whether it filters, and does not just mix channels or upsample."""
        return self.label.startswith("L") and max(self.module.kernel_size) > 1


@torch.no_grad()
def trace_layers(network: nn.Module, images: Tensor) -> list[Layer]:
    """Others' levels are read off the sizes of feature maps, which needs no knowledge of names."""
    widths: dict[nn.Module, int] = {}
    upsampling: set[nn.Module] = set()

    def note(module: nn.Module, _: object, output: Tensor) -> None:
        convs = [part for part in module.modules() if is_image_filter(part)]
        # Squeeze-and-excitation works on a single pixel, for the level that it is part of.
        width = output.shape[-1] if output.shape[-1] > 1 else next(reversed(widths.values()), 1)
        widths.update(dict.fromkeys(convs, width))
        if isinstance(module, Upsampling) or module.transposed:
            upsampling.update(convs)

    with ExitStack() as undo:
        for module in network.modules():
            undo.callback(setattr, module, "training", module.training)
            if is_image_filter(module) or isinstance(module, Upsampling):
                undo.enter_context(module.register_forward_hook(note))
        network.eval()(images)

    names = {module: name for name, module in network.named_modules()}
    stated, widest = _stated_levels(network), max(widths.values())
    levels = [stated.get(conv, 1 + round(math.log2(widest / w))) for conv, w in widths.items()]
    bottom = max(range(len(levels)), key=lambda place: (levels[place], place))
    layers, counts = [], Counter[str]()
    for place, (module, level) in enumerate(zip(widths, levels, strict=True)):
        assert isinstance(module, Convolution)
        kind = "U" if module in upsampling else "L"
        counts[kind] += 1
        side: Literal["encoder", "decoder"] = "encoder" if place <= bottom else "decoder"
        layers.append(Layer(f"{kind}{counts[kind]}", names[module], level, side, module))
    return layers


def _stated_levels(network: nn.Module) -> dict[nn.Module, int]:
    """In 3D, a level of our U-Net can be as wide as the one above."""
    if not isinstance(network, UNet) or network.spec.model.encoder:
        return {}
    down = enumerate(network.encoder.get_submodule("levels").children(), start=1)
    stages = (*down, *enumerate(reversed(network.decoder), start=1))
    return {conv: level for level, stage in stages for conv in convolutions(stage)}
