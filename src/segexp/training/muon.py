"""Muon (Jordan et al. 2024) for convolution kernels.

torch's own takes matrices only, and orthogonalises them one by one. Here each kernel is flattened,
and those with as many rows go through in one batch.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # updates are scaled to AdamW's usual size, so that both share a rate


class Muon(torch.optim.Optimizer):
    """Each group needs an `lr`, as a tensor on the parameters' device, and a `weight_decay`."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, bf16: bool) -> None:
        super().__init__(groups, {"momentum": momentum})
        self.dtype = torch.bfloat16 if bf16 else torch.float32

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
            for kernel, direction in zip(kernels, nesterov, strict=True):
                # In the order of channels-last memory, so that flattening copies nothing.
                by_rows[len(kernel)].append((kernel, direction.permute(0, 2, 3, 1).flatten(1)))
            for members in by_rows.values():
                # Columns of zeros change nothing, so they can fill out the batch.
                batch = pad_sequence([matrix.T for _, matrix in members], batch_first=True).mT
                updates = orthogonalise(batch, self.dtype).float().mul_(group["lr"])
                for (kernel, matrix), update in zip(members, updates, strict=True):
                    target = kernel.permute(0, 2, 3, 1)
                    scale = _ADAMW_RMS * max(matrix.shape) ** 0.5
                    target.sub_(update[:, : matrix.shape[1]].view(target.shape), alpha=scale)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values to about 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / (norms + 1e-12)).to(dtype, memory_format=torch.contiguous_format)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear
        )
    return x
