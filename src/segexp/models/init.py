"""Random initialisation of convolutions."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from segexp.models.layers import UniformConv2d, convolutions
from segexp.models.network import Network
from segexp.seeds import derive_seed, forked_generators
from segexp.specs.network import InitScheme, InitSpec

# Each fills a kernel laid out as (out, in, height, width).
SCHEMES: dict[InitScheme, Callable[[Tensor], object] | None] = {
    "he_fan_out": partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu"),
    "he_fan_in": partial(nn.init.kaiming_normal_, mode="fan_in", nonlinearity="relu"),
    "he_uniform": partial(nn.init.kaiming_uniform_, mode="fan_in", nonlinearity="relu"),
    "glorot": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "torch_default": None,
}

_BACKGROUND_PRIOR = 0.9


def seeded(seed: int, name: str) -> AbstractContextManager[None]:
    """Draw from the initialisation stream, leaving the global generators as they were."""
    return forked_generators(derive_seed(seed, "init", name))


@torch.no_grad()
def initialise(network: nn.Module, scheme: InitScheme, seed: int) -> None:
    """Each layer draws by its own name, so variants start alike in the layers that they share."""
    if scheme == "own":
        return
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            with seeded(seed, name):
                _initialise_layer(layer, SCHEMES[scheme])


@torch.no_grad()
def initialise_network(network: Network, init: InitSpec, seed: int) -> None:
    initialise(network, init.scheme, seed)
    if init.heads == "prior":
        # Random logits would grow with the features, and so depend on `init` and `skip`. With even
        # odds for all classes, a narrow network spends all its channels on finding the background.
        odds = _BACKGROUND_PRIOR / (1 - _BACKGROUND_PRIOR) * (network.classes - 1)
        for layer in network.logit_layers():
            for conv in convolutions(layer):
                conv.weight.zero_()
        network.favour_background(math.log(odds))


def _initialise_layer(
    layer: nn.Conv2d | nn.ConvTranspose2d, fill: Callable[[Tensor], object] | None
) -> None:
    if fill is None or isinstance(layer, UniformConv2d):
        layer.reset_parameters()
        return
    # A transposed convolution stores (in, out, ...), which would swap the fans.
    kernel = layer.weight.transpose(0, 1) if layer.transposed else layer.weight
    values = kernel.new_empty(kernel.shape)
    fill(values)
    kernel.copy_(values)
    if layer.bias is not None:
        layer.bias.zero_()
