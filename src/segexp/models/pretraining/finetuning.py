"""Giving a whole trained network's weights to one that may segment other classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from segexp.models.layers import convolutions
from segexp.models.network import Network

_NEW_CLASS_LOG_ODDS = -4.0  # against the background, so that it takes no pixel at first


@torch.no_grad()
def load_whole(
    network: Network,
    weights: Mapping[str, Tensor],
    earlier: Sequence[str],
    now: Sequence[str],
    *,
    sigmoid: bool = False,
) -> None:
    """`earlier` and `now` name the classes. Each output goes on to the class of its name.

    A `sigmoid` head has no output for the background, whose logit is 0.
    """
    own = network.state_dict()
    fitting = {k: v for k, v in weights.items() if k in own and v.shape == own[k].shape}
    names = {layer: name for name, layer in network.named_modules()}
    sources = source_outputs(earlier, now)
    for conv in (conv for layer in network.logit_layers() for conv in convolutions(layer)):
        for key, fresh in conv.named_parameters(prefix=names[conv]):
            axis = int(fresh.ndim > 1 and conv.transposed)
            trained, shape = weights[key].movedim(axis, 0), fresh.movedim(axis, 0).shape
            outputs = len(earlier) + 1 - sigmoid
            same_layer = len(trained) * (len(sources) - sigmoid) == shape[0] * outputs
            # In a foreign network, a hidden layer can be as wide as the logits by chance.
            if same_layer and trained.shape[1:] == shape[1:]:
                rows = _rows_by_class(
                    trained.reshape(outputs, -1), sources, sigmoid, fresh.ndim == 1
                )
                fitting[key] = rows.reshape(shape).movedim(0, axis)
    network.load_state_dict(own | fitting)


def source_outputs(earlier: Sequence[str], now: Sequence[str]) -> list[int | None]:
    """For the background and then each class, its earlier output. None for a new class."""
    places = {name.lower(): place for place, name in enumerate(earlier, start=1)}
    return [0, *(places.get(name.lower()) for name in now)]


def _rows_by_class(
    rows: Tensor, sources: Sequence[int | None], sigmoid: bool, is_bias: bool
) -> Tensor:
    if sigmoid:
        rows = torch.cat([torch.zeros_like(rows[:1]), rows])
    new = rows[0] + _NEW_CLASS_LOG_ODDS * is_bias
    return torch.stack([new if source is None else rows[source] for source in sources[sigmoid:]])
