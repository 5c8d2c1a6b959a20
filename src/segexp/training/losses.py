"""Losses of float32 logits against class probabilities, both (batch, classes, *size).

A pixel whose targets are all zero is ignored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from segexp.plugins import is_plugin
from segexp.specs.train import LossSpec
from segexp.training.foreign_losses import ForeignLoss

Loss = Callable[[Tensor, Tensor], Tensor]

_SMOOTHING = 1e-5
_CERTAIN = 30.0  # a logit that leaves the other classes no probability in float32


def build_loss(spec: LossSpec) -> Loss:
    """The default is ours, since MONAI's cannot sum over ranks and takes its softmax twice."""
    if is_plugin(spec.name):
        return ForeignLoss.named(spec)
    if spec.name == "ce":
        return F.cross_entropy
    if spec.name in ("dice", "dice_ce"):
        return BatchDice(with_cross_entropy=spec.name == "dice_ce")
    if spec.name == "hidy_dice_batch":
        return BatchDice(with_background=True, squared=True)
    from monai.losses import DiceLoss, FocalLoss

    if spec.name == "focal":
        return FocalLoss(use_softmax=True, gamma=2.0)
    return DiceLoss(softmax=True, squared_pred=True, smooth_nr=_SMOOTHING, smooth_dr=_SMOOTHING)


class BatchDice(nn.Module):
    """One Dice per class over the whole batch, on all ranks."""

    def __init__(
        self, with_cross_entropy: bool = False, with_background: bool = False, squared: bool = False
    ) -> None:
        super().__init__()
        self.with_cross_entropy, self.with_background = with_cross_entropy, with_background
        self.squared = squared  # the terms of the denominator
        self.regions: Sequence[Sequence[int]] = ()  # if set, one Dice for each union of classes

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.regions or self.squared:
            cross_entropy = F.cross_entropy(logits, targets) if self.with_cross_entropy else 0
            probabilities = logits.softmax(1)
            if self.regions:
                probabilities, targets = self._by_region(probabilities), self._by_region(targets)
            masks = (mask.square() if self.squared else mask for mask in (probabilities, targets))
            sums = [_by_class(part) for part in (probabilities * targets, *masks)]
        else:
            cross_entropy, *sums = _SoftmaxSums.apply(logits, targets)
            sums.append(_by_class(targets))
        dice_loss = self._dice_loss(torch.stack(sums))
        return dice_loss + cross_entropy if self.with_cross_entropy else dice_loss

    def _dice_loss(self, sums: Tensor) -> Tensor:
        if distributed.is_initialized() and sums.requires_grad:
            totals = sums.detach().clone()
            distributed.all_reduce(totals)
            # The value is the total. DDP averages the ranks' gradients, where these must add up.
            sums = totals + distributed.get_world_size() * (sums - sums.detach())
        overlap, predicted, true = sums if self.with_background else sums[:, 1:]
        return 1 - ((2 * overlap + _SMOOTHING) / (predicted + true + _SMOOTHING)).mean()

    def _by_region(self, maps: Tensor) -> Tensor:
        """The background, and then each region's probability."""
        unions = [torch.stack([maps[:, one] for one in region]).sum(0) for region in self.regions]
        return torch.stack([maps[:, 0], *unions], dim=1)


class _SoftmaxSums(torch.autograd.Function):
    """The cross-entropy, and each class's overlap and predicted size.

    Autograd would pass over every class at every pixel three times as often. In 3D, or with many
    classes, that takes as long as the network.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probabilities = logits.log_softmax(1)
        scratch = log_probabilities * targets
        cross_entropy = -scratch.sum() / targets[:, 0].numel()
        probabilities = log_probabilities.exp_()
        ctx.save_for_backward(probabilities, targets)
        overlaps = _by_class(torch.mul(probabilities, targets, out=scratch))
        return cross_entropy, overlaps, _by_class(probabilities)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        probabilities, targets = ctx.saved_tensors
        of_entropy, of_overlaps, of_sizes = (
            g.view(-1, *[1] * (targets.ndim - 2)) for g in gradients
        )
        # With respect to the log probabilities, and from there through the softmax.
        result = (targets * of_overlaps).add_(of_sizes).mul_(probabilities)
        result.addcmul_(targets, of_entropy / -targets[:, 0].numel())
        return result.addcmul_(probabilities, result.sum(1, keepdim=True), value=-1), None


def _by_class(maps: Tensor) -> Tensor:
    return maps.sum((0, *range(2, maps.ndim)))


def supervise(
    loss: Loss, outputs: list[Tensor], targets: Tensor, *, masked: bool = False
) -> Tensor:
    """The loss of each head against targets of its size; each coarser head counts half.

    Ignored pixels are looked for only if `masked`.
    """
    weights = [0.5**level for level in range(len(outputs))]
    pool = F.adaptive_avg_pool2d if targets.ndim == 4 else F.adaptive_avg_pool3d
    terms = []
    for weight, logits in zip(weights, outputs, strict=True):
        if logits.shape != targets.shape:
            targets = pool(targets, logits.shape[2:])  # type: ignore[arg-type]
        # Sums over an image overflow half precision.
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        pair = _without_ignored(logits, targets) if masked else (logits, targets)
        terms.append(loss(*pair) * (weight / sum(weights)))
    return torch.stack(terms).sum()


def _without_ignored(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Ignored pixels become background that is predicted perfectly, which suits any loss."""
    known = targets.sum(1, keepdim=True) > 0.999
    background = torch.zeros_like(targets)
    background[:, 0] = 1
    return logits.where(known, _CERTAIN * (2 * background - 1)), targets.where(known, background)
