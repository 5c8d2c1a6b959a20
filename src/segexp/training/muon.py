"""Muon (Jordan et al. 2024) for convolution kernels.

torch's own takes matrices only, and iterates on each in turn. Here kernels are flattened, and the
iteration runs in batches on their small Gram matrices, which takes a third of the arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3  # the usual five also lift the faintest directions, which gains nothing
_ADAMW_BETAS = (0.9, 0.99)
_ADAMW_RMS = 0.2  # updates are scaled to AdamW's usual size, so that both share a rate


class Muon(torch.optim.Optimizer):
    """Muon for the groups marked `orthogonal`, and AdamW for the others, at one rate."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float) -> None:
        # `fused` tells torch that AdamW's step counts belong on the parameters' device.
        defaults = {"lr": lr, "weight_decay": 0.0, "orthogonal": True, "fused": True}
        super().__init__(groups, defaults | {"momentum": momentum, "betas": _ADAMW_BETAS})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            if used := [weight for weight in group["params"] if weight.grad is not None]:
                (self._orthogonal_step if group["orthogonal"] else self._adamw_step)(group, used)
        return loss

    def _orthogonal_step(self, group: dict[str, Any], kernels: list[Tensor]) -> None:
        gradients: Any = [kernel.grad for kernel in kernels]
        # At unit length, so that one hard batch cannot take over the momentum.
        lengths = torch._foreach_clamp_min(torch._foreach_norm(gradients), 1e-12)
        gradients = torch._foreach_div(gradients, lengths)
        momenta = self._buffers("momentum", kernels, torch.zeros_like)
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        nesterov = torch._foreach_lerp(gradients, momenta, group["momentum"])
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])

        by_rows = defaultdict(list)
        for kernel, direction in zip(kernels, nesterov, strict=True):
            weights, direction = _wide_matrices(kernel, direction)
            by_rows[len(weights)].append((weights, direction))
        with _in_full_float32():
            for members in by_rows.values():
                grams = torch.stack([direction @ direction.T for _, direction in members])
                factors = orthogonalising_factors(grams) * group["lr"]
                for (weights, direction), factor in zip(members, factors, strict=True):
                    weights.addmm_(factor, direction, alpha=-_ADAMW_RMS * weights.shape[1] ** 0.5)

    def _adamw_step(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        gradients: Any = [weight.grad for weight in weights]
        adamw(
            weights,
            gradients,
            self._buffers("exp_avg", weights, torch.zeros_like),
            self._buffers("exp_avg_sq", weights, torch.zeros_like),
            [],
            self._buffers("step", weights, lambda weight: weight.new_zeros((), dtype=torch.float)),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _buffers(
        self, name: str, weights: list[Tensor], make: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = make(weight)
        return [self.state[weight][name] for weight in weights]


def orthogonalising_factors(grams: Tensor) -> Tensor:
    """For each X @ X.T, the matrix F that takes all but the smallest singular values to about 1.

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


def _wide_matrices(kernel: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A view of the kernel with no more rows than columns, and the direction laid out alike."""
    if not kernel.is_contiguous():  # channels last
        kernel, direction = kernel.movedim(1, -1), direction.movedim(1, -1)
    kernel, direction = kernel.view(len(kernel), -1), direction.reshape(len(kernel), -1)
    return (kernel, direction) if len(kernel) <= kernel.shape[1] else (kernel.T, direction.T)


@contextmanager
def _in_full_float32() -> Iterator[None]:
    """In TF32 the iteration would blow up."""
    matmul = torch.backends.cuda.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier
