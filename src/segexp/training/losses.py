"""Losses of float32 logits against class probabilities, both (batch, classes, rows, columns)."""

from collections.abc import Callable

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor

from segexp.specs.train import LossSpec

Loss = Callable[[Tensor, Tensor], Tensor]

_SMOOTHING = 1e-5


def build_loss(spec: LossSpec) -> Loss:
    """The default is ours, since MONAI's cannot sum over ranks and takes its softmax twice."""
    own: dict[str, Loss] = {"dice_ce": dice_ce, "dice": dice, "ce": F.cross_entropy}
    if spec.name in own:
        return own[spec.name]
    from monai.losses import DiceLoss, FocalLoss

    if spec.name == "focal":
        return FocalLoss(use_softmax=True, gamma=2.0)
    return DiceLoss(softmax=True, squared_pred=True, smooth_nr=_SMOOTHING, smooth_dr=_SMOOTHING)


def dice_ce(logits: Tensor, targets: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(1)
    cross_entropy = -(log_probabilities * targets).mean() * logits.shape[1]
    return cross_entropy + _batch_dice_loss(log_probabilities.exp(), targets)


def dice(logits: Tensor, targets: Tensor) -> Tensor:
    return _batch_dice_loss(logits.softmax(1), targets)


def _batch_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """One Dice per foreground class over the whole batch, on all ranks."""
    parts = (probabilities * targets, probabilities, targets)
    sums = torch.stack([part.sum((0, 2, 3)) for part in parts])
    if distributed.is_initialized():
        totals = sums.detach().clone()
        distributed.all_reduce(totals)
        # The value is the total. DDP averages the ranks' gradients, where these must add up.
        sums = totals + distributed.get_world_size() * (sums - sums.detach())
    overlap, predicted, true = sums[:, 1:]
    return 1 - ((2 * overlap + _SMOOTHING) / (predicted + true + _SMOOTHING)).mean()


def supervise(loss: Loss, outputs: list[Tensor], targets: Tensor) -> Tensor:
    """The loss of each head against targets of its size; each coarser head counts half."""
    weights = [0.5**level for level in range(len(outputs))]
    terms = []
    for weight, logits in zip(weights, outputs, strict=True):
        if logits.shape != targets.shape:
            targets = F.adaptive_avg_pool2d(targets, (logits.shape[2], logits.shape[3]))
        # Sums over an image overflow half precision.
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        terms.append(loss(logits, targets) * (weight / sum(weights)))
    return torch.stack(terms).sum()
