"""Choosing a device and a precision."""

import platform
from dataclasses import dataclass
from typing import TypeVar

import torch

from segexp.errors import UserError

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool

    @staticmethod
    def choose(
        accelerator: str = "auto",
        precision: str = "auto",
    ) -> "Hardware":
        if accelerator == "gpu" and not torch.cuda.is_available():
            raise UserError("A GPU was asked for, but torch sees no CUDA device.")
        if accelerator != "cpu" and torch.cuda.is_available():
            device, native = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            # Emulated bf16 is slower than fp32, so only these instructions count.
            capabilities = torch.cpu.get_capabilities()
            device, native = "cpu", any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))
        return Hardware(
            torch.device(device), native if precision == "auto" else precision == "bf16"
        )

    def place(self, network: Module) -> Module:
        """On the device and in the layout that convolutions are fastest in. Changes `network`."""
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive the capture of a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name()
        else:
            cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
            name = f"{cpu}, {torch.get_num_threads()} threads"
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"
