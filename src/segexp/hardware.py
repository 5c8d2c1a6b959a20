"""Choosing a device and a precision."""

import logging
import platform
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from segexp.errors import UserError

log = logging.getLogger(__name__)

_BUILDS = "https://pytorch.org/get-started/locally"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool

    @staticmethod
    def choose(
        accelerator: str = "auto",
        precision: str = "auto",
    ) -> Hardware:
        if usable_gpus(accelerator):
            device, native = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            # Emulated bf16 is slower than fp32, so only these instructions count.
            device, native = "cpu", any(map(_cpu_capabilities().get, ("avx512_bf16", "amx_bf16")))
        return Hardware(
            torch.device(device), native if precision == "auto" else precision == "bf16"
        )

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive the capture of a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name()
        else:
            cpu = _cpu_capabilities().get("cpu_name") or platform.machine()
            name = f"{cpu}, {torch.get_num_threads()} threads"
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"


def usable_gpus(accelerator: str) -> int:
    """How many GPUs can run this torch. `auto` falls back on the CPU, and says why."""
    if accelerator == "cpu":
        return 0
    with warnings.catch_warnings(action="ignore"):  # torch's own say the same, at length
        count = torch.cuda.device_count()
        mismatch = _build_mismatch(count) if count else None
    if accelerator == "gpu" and (mismatch or not count):
        raise UserError(mismatch or "A GPU was asked for, but torch sees no CUDA device.")
    if mismatch:
        _warn_once(f"{mismatch} Until then, this runs on the CPU.")
    return 0 if mismatch else count


def _build_mismatch(gpus: int) -> str | None:
    """The driver counts its GPUs even where this build of torch cannot use them."""
    if torch.version.cuda is None:  # ROCm
        return None
    build = f"this torch, which is built for CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        return (
            f"The NVIDIA driver cannot start {build}. If nvidia-smi shows an older CUDA, update "
            f"the driver or install torch's cu126 build: {_BUILDS}."
        )
    # Machine code (sm) runs on later chips of its generation, and PTX (compute) on all later ones.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    kernels = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    for index in range(gpus):
        chip = torch.cuda.get_device_capability(index)
        older = [(kind, target) for kind, target in kernels if target <= chip]
        if kernels and not any(kind == "compute" or one[0] == chip[0] for kind, one in older):
            return (
                f"The {torch.cuda.get_device_name(index)} has no kernels in {build}. Install "
                f"torch's {'newest CUDA' if older else 'cu126'} build: {_BUILDS}."
            )
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _cpu_capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):  # since torch 2.11
        return torch.cpu.get_capabilities()
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}
