"""Random initialisation of convolutions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from segexp.models.layers import UniformConv2d
from segexp.seeds import derive_seed
from segexp.specs.network import InitScheme

# Each fills a kernel laid out as (out, in, height, width).
SCHEMES: dict[InitScheme, Callable[[Tensor], object] | None] = {
    "he_fan_out": partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu"),
    "he_fan_in": partial(nn.init.kaiming_normal_, mode="fan_in", nonlinearity="relu"),
    "he_uniform": partial(nn.init.kaiming_uniform_, mode="fan_in", nonlinearity="relu"),
    "glorot": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "torch_default": None,
}


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Draw from the initialisation stream, leaving torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "init", name))
        yield


@torch.no_grad()
def initialise(network: nn.Module, scheme: InitScheme, seed: int) -> None:
    """Each layer draws by its own name, so variants start alike in the layers that they share."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            with seeded(seed, name):
                _initialise_layer(layer, SCHEMES[scheme])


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
