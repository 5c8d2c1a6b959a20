"""Choosing a device, with stand-ins for the driver's answers."""

import logging

import pytest
import torch

from segexp import UserError, hardware
from segexp.hardware import Hardware
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainerSpec
from segexp.studies.launch.slots import Slots, visible_gpus

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs. torch's own code still reads CUDA_VISIBLE_DEVICES."""

    def set_up(chip=(9, 0), build=CUDA_13, driver_starts=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        stand_ins = {
            "_is_compiled": lambda: True,
            "_cached_device_count": None,
            "_raw_device_count_nvml": lambda: 2,
            "_raw_device_uuid_nvml": lambda: ["GPU-aa", "GPU-bb"],
            "is_available": lambda: driver_starts,
            "is_bf16_supported": lambda **_: True,
            "get_arch_list": lambda: build,
            "get_device_capability": lambda index: chip,
            "get_device_name": lambda index: "Stand-in",
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        hardware._warn_once.cache_clear()

    return set_up


@pytest.mark.parametrize(
    ("named", "gpus"),
    [
        *((named, []) for named in ("", "none", "NoDevFiles", "-1", "5", "-1,0")),
        ("0,-1,1", ["0"]),
        ("1,7,0", ["1"]),
        ("1, 0", ["1", "0"]),
        ("GPU-bb,GPU-zz", ["GPU-bb"]),
    ],
)
def test_gpus_are_counted_as_cuda_counts_them(named, gpus, machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert visible_gpus("auto") == gpus


@pytest.mark.parametrize(
    ("mismatch", "advice"),
    [
        ({"chip": (7, 0)}, "no kernels .* cu126"),
        ({"driver_starts": False}, "update the driver or install torch's cu126"),
        ({"chip": (12, 0), "build": CUDA_12}, "no kernels .* newest CUDA"),
    ],
)
def test_a_torch_that_cannot_use_the_gpu_names_the_build(
    mismatch, advice, machine, monkeypatch, caplog
):
    machine(**mismatch)
    with pytest.raises(UserError, match=advice):
        Hardware.choose("gpu")
    monkeypatch.setattr(hardware.log, "handlers", [caplog.handler])
    monkeypatch.setattr(hardware.log, "propagate", False)
    assert Hardware.choose().device.type == "cpu"
    assert "on the CPU" in str(Slots.divide(LauncherSpec(), [TrainerSpec()]))
    [warning] = caplog.records
    assert warning.levelno == logging.WARNING and "Until then" in warning.message


@pytest.mark.parametrize(
    ("chip", "build"), [((8, 9), CUDA_13), ((13, 0), CUDA_13), ((7, 0), CUDA_12), ((9, 0), CUDA_12)]
)
def test_a_gpu_that_the_build_covers_is_used(chip, build, machine):
    machine(chip, build)
    assert Hardware.choose().device.type == "cuda"
