"""Random initialisation of convolutions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from segexp.models.layers import Convolution, convolutions, is_image_filter
from segexp.models.network import Network
from segexp.seeds import derive_seed, forked_generators
from segexp.specs.network import InitScheme

# Each fills a kernel laid out as (out, in, ...).
SCHEMES: dict[InitScheme, Callable[[Tensor], object] | None] = {
    "he_fan_out": partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu"),
    "he_fan_in": partial(nn.init.kaiming_normal_, mode="fan_in", nonlinearity="relu"),
    "he_uniform": partial(nn.init.kaiming_uniform_, mode="fan_in", nonlinearity="relu"),
    "glorot": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "torch_default": None,
}

_LEAST_SHARE = 1e-4  # a class that a few batches lack must stay within reach


def seeded(seed: int, name: str) -> AbstractContextManager[None]:
    """Draw from the initialisation stream, leaving the global generators as they were."""
    return forked_generators(derive_seed(seed, "init", name))


@torch.no_grad()
def initialise(network: nn.Module, scheme: InitScheme, seed: int) -> None:
    """Each layer draws by its own name, so variants start alike in the layers that they share."""
    if scheme == "own":
        return
    for name, layer in network.named_modules():
        if is_image_filter(layer) and not _is_deliberate(layer.weight):
            with seeded(seed, name):
                _initialise_layer(layer, SCHEMES[scheme])


@torch.no_grad()
def start_heads_at(network: Network, class_shares: Tensor) -> None:
    """Make the network predict these shares everywhere, the background's first.

    Random logits would grow with the features, and so depend on `init` and `skip`. And from odds
    that are too even, a network first spends all its channels on finding the background.
    """
    for layer in network.logit_layers():
        for conv in convolutions(layer):
            conv.weight.zero_()
    shares = class_shares.clamp(min=_LEAST_SHARE)
    network.set_logit_biases((shares / shares[0]).log())


def _is_deliberate(weight: Tensor) -> bool:
    """A fixed filter, or a branch that starts at zero, is part of an idea."""
    return not weight.requires_grad or not (weight.is_meta or weight.any())


def _initialise_layer(layer: Convolution, fill: Callable[[Tensor], object] | None) -> None:
    if fill is None:
        layer.reset_parameters()
        return
    # A transposed convolution stores (in, out, ...), which would swap the fans.
    kernel = layer.weight.transpose(0, 1) if layer.transposed else layer.weight
    values = kernel.new_empty(kernel.shape)
    fill(values)
    kernel.copy_(values)
    if layer.bias is not None:
        layer.bias.zero_()
