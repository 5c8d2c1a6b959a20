"""Folding batch normalisation into the convolution before it, which saves a pass over memory."""

import copy
from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from segexp.models.network import Network

_PAIRS = ((nn.Conv2d, nn.BatchNorm2d), (nn.Conv3d, nn.BatchNorm3d))


def folded(network: Network) -> Network:
    """A copy for prediction only, which computes the same up to rounding."""
    network = copy.deepcopy(network).eval()
    for layers in list(network.modules()):
        # Subclasses may use their layers or weights in ways of their own.
        if type(layers).forward is not nn.Sequential.forward:
            continue
        parts: list[tuple[str, Any]] = list(layers._modules.items())
        for (conv_name, conv), (norm_name, norm) in pairwise(parts):
            if (type(conv), type(norm)) in _PAIRS and norm.track_running_stats:
                layers.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
                layers.set_submodule(norm_name, nn.Identity())
    return network
