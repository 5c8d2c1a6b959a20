"""Replaying a whole training step as one CUDA graph.

A small network's step is hundreds of short kernels, and launching them one by one leaves the GPU
idle most of the time.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_EAGER_STEPS = 3  # cuDNN picks its kernels and optimisers make their state; neither can be captured


class GraphedStep:
    """Calls `step` with host tensors of unchanging shapes. Every call is one real step."""

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []
        self.calls = 0

    def __call__(self, *batch: Tensor) -> None:
        self.inputs = self.inputs or [torch.empty_like(part, device=self.device) for part in batch]
        for fixed, part in zip(self.inputs, batch, strict=True):
            fixed.copy_(part, non_blocking=True)
        self.calls += 1
        if self.calls <= _EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == _EAGER_STEPS + 1:
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.step(*self.inputs)
        self.graph.replay()
