"""Replaying a step as one CUDA graph.

A small network's step is hundreds of short kernels, and launching them one by one leaves the GPU
idle most of the time.
"""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

WITHOUT_GRAPH = "This run goes on without a CUDA graph, and so more slowly: %s."
_EAGER_STEPS = 3  # cuDNN picks its kernels and optimisers make their state; neither can be captured


class GraphedStep:
    """Calls `step` with tensors of unchanging shapes. Every call is one real step.

    What `step` returns is written over by the next call.
    """

    def __init__(self, step: Callable[..., Any], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.calls, self.waits_for_host = 0, False

    def __call__(self, *batch: Tensor) -> Any:
        self.inputs = self.inputs or [torch.empty_like(part, device=self.device) for part in batch]
        for fixed, part in zip(self.inputs, batch, strict=True):
            fixed.copy_(part, non_blocking=True)
        self.calls += 1
        if self.calls == _EAGER_STEPS + 1 and not self.waits_for_host:
            self._capture()
        if self.graph is not None:
            self.graph.replay()
            return self.outputs
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = (
                self._watched_step() if self.calls == _EAGER_STEPS else self.step(*self.inputs)
            )
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def _watched_step(self) -> Any:
        """A step that waits for the device fails the capture, which can leave CUDA unusable."""
        earlier = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                torch.cuda.set_sync_debug_mode("warn")
                outputs = self.step(*self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
        self.waits_for_host = any("called a synchronizing" in str(one.message) for one in warned)
        if self.waits_for_host:
            log.warning(WITHOUT_GRAPH, "its step copies values to or from the host")
        return outputs

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream, which a failed capture leaves changed.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self.outputs = self.step(*self.inputs)
        except RuntimeError as error:
            log.warning(WITHOUT_GRAPH, str(error).partition("\n")[0])
        else:
            self.graph = graph
