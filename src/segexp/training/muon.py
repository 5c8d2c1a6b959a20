"""Muon (Jordan et al. 2024) for convolution kernels in channels-last memory.

torch's own takes matrices only, and iterates on each in turn. Here kernels are flattened, and the
iteration runs in batches on their small Gram matrices, which takes a third of the arithmetic.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # updates are scaled to AdamW's usual size, so that both share a rate


class Muon(torch.optim.Optimizer):
    """Each group needs an `lr`, as a tensor on the parameters' device, and a `weight_decay`."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})
        torch.set_float32_matmul_precision("highest")  # in TF32 the iteration would blow up

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels = group["params"]
            gradients = [kernel.grad for kernel in kernels]
            for kernel in kernels:
                if "momentum" not in self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
            momenta = [self.state[kernel]["momentum"] for kernel in kernels]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            nesterov = torch._foreach_lerp(gradients, momenta, group["momentum"])
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])

            by_rows = defaultdict(list)
            for pair in zip(kernels, nesterov, strict=True):
                weights, direction = map(_wide_matrix, pair)
                by_rows[len(weights)].append((weights, direction))
            for members in by_rows.values():
                grams = torch.stack([direction @ direction.T for _, direction in members])
                factors = orthogonalising_factors(grams) * group["lr"]
                for (weights, direction), factor in zip(members, factors, strict=True):
                    weights.addmm_(factor, direction, alpha=-_ADAMW_RMS * weights.shape[1] ** 0.5)


def orthogonalising_factors(grams: Tensor) -> Tensor:
    """For each X @ X.T, the matrix F such that F @ X has singular values of about 1.

    Squaring doubles the range of values, so this needs float32.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    identity = torch.eye(grams.shape[1], device=grams.device)
    grams, factors, diagonal = grams / squared_norms, identity, linear * identity
    for iteration in range(_ITERATIONS):
        step = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic).add_(diagonal)
        factors = step @ factors if iteration else step
        if iteration + 1 < _ITERATIONS:
            grams = step @ grams @ step
    return factors * squared_norms.rsqrt()


def _wide_matrix(kernel: Tensor) -> Tensor:
    """A view with no more rows than columns."""
    matrix = kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T
