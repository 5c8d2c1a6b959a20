"""A way round a fault in oneDNN's bf16 convolutions on the CPU.

Over a map with fewer slices than the kernel spans, they give garbage weight gradients, and can
corrupt memory. Any network can meet that, so such calls are caught and run in float32.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def guarding_shallow_maps(images: Tensor) -> AbstractContextManager[object]:
    at_risk = images.ndim == 5 and images.is_cpu and torch.is_autocast_enabled("cpu")
    return _Guard() if at_risk and torch.is_grad_enabled() else nullcontext()


class _Guard(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_conv3d if func is torch.conv3d else func)(*args, **kwargs or {})


def _conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    span = 1 + (weight.shape[2] - 1) * (dilation if isinstance(dilation, int) else dilation[0])
    if input.shape[-3] >= span:
        return torch.conv3d(input, weight, bias, stride, padding, dilation, groups)
    with torch.autocast("cpu", enabled=False):
        bias = None if bias is None else bias.float()
        return torch.conv3d(input.float(), weight.float(), bias, stride, padding, dilation, groups)
