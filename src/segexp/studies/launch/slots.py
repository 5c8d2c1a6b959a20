"""This machine's devices, and who is using them."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from segexp.data.scans import usable_cores
from segexp.errors import UserError
from segexp.hardware import usable_gpus
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainerSpec

_THREAD_SCALING = 0.7  # n threads train about n ** 0.7 times as fast as one
_MOST_THREADS_WITH_A_GPU = 4


@dataclass
class Slots:
    devices: list[str]  # GPU ids, or groups of cores
    runs_per_device: int
    threads: int  # for each rank of each run
    on_gpus: bool
    booked: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def divide(spec: LauncherSpec, trainers: Sequence[TrainerSpec]) -> Slots:
        """Threads change rounding, so they follow from all of a study's runs, done or not."""
        cores, widest = spec.cores or usable_cores(), max(one.devices for one in trainers)
        if any(one.num_nodes > 1 for one in trainers):
            raise UserError("trainer.num_nodes above 1 needs a cluster: hydra/launcher=slurm.")
        accelerators = {one.accelerator for one in trainers}
        # The strictest choice among the runs decides whether a missing GPU is a mistake.
        gpus = visible_gpus(next(one for one in ("gpu", "auto", "cpu") if one in accelerators))
        if not gpus:
            runs = spec.runs_per_device or _fastest_split(len(trainers), max(cores // widest, 1))
            groups = [str(index) for index in range(runs * widest)]
            return Slots(groups, 1, _threads(cores // len(groups)), on_gpus=False)
        if widest > len(gpus):
            raise UserError(f"trainer.devices={widest}, but {len(gpus)} GPUs are visible.")
        share = spec.runs_per_device or 1
        threads = _threads(min(cores // (share * len(gpus)), _MOST_THREADS_WITH_A_GPU))
        return Slots(gpus, share, threads, on_gpus=True)

    @property
    def count(self) -> int:
        return len(self.devices) * self.runs_per_device

    def take(self, wanted: int) -> tuple[str, ...] | None:
        """Book the least busy devices, if enough have room."""
        free = [device for device in self.devices if self.booked[device] < self.runs_per_device]
        chosen = sorted(free, key=self.booked.__getitem__)[:wanted]
        if len(chosen) < wanted:
            return None
        self.booked.update(chosen)
        return tuple(chosen)

    def release(self, devices: Sequence[str]) -> None:
        self.booked.subtract(devices)

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)} each"
        if self.on_gpus:
            return f"{self.runs_per_device} at a time on GPU {', '.join(self.devices)}, {threads}"
        return f"{self.count} at a time on the CPU, {threads}"


def visible_gpus(accelerator: str) -> list[str]:
    """CUDA reads CUDA_VISIBLE_DEVICES up to its first invalid id, so its count says how far."""
    count = usable_gpus(accelerator)
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",")[:count]]
    return [str(index) for index in range(count)]


def _threads(cores: int) -> int:
    """A user's OMP_NUM_THREADS is a limit for each run."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(cores, int(limit) if limit.isdigit() else cores), 1)


def _fastest_split(runs: int, cores: int) -> int:
    """How many runs at a time. Three on two cores are done sooner in turn, with both cores each."""

    def duration(at_once: int) -> float:
        return math.ceil(runs / at_once) / _threads(cores // at_once) ** _THREAD_SCALING

    return min(range(min(runs, cores), 0, -1), key=duration)
