"""What a study will cost, for a dry run."""

import time
from dataclasses import dataclass

import torch

from segexp.data.grid import as_input
from segexp.hardware import Hardware
from segexp.models.build import count_parameters, training_flops_per_patch
from segexp.runs.job import Job

_TIMED_SECONDS = 0.2
_CPU_PATCHES = 2  # a large network's whole batch would take a minute


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops_per_step: float
    seconds_per_step: float


def measure_cost(job: Job) -> Cost:
    """Times the network's forward and backward pass on this machine, on noise."""
    trainer, plan, batch_size = job.spec.trainer, job.dataset.plan, job.samples_per_step
    hardware = Hardware.choose("cpu" if trainer.accelerator == "cpu" else "auto", trainer.precision)
    network = job.build_network()
    flops = batch_size * training_flops_per_patch(network, plan)
    patches = _CPU_PATCHES if hardware.device.type == "cpu" else job.dataset.batch_size
    channels = len(plan.intensity) * (plan.patch[0] + 2 * plan.context)
    images = as_input(torch.randn(patches, channels, *plan.patch[1:], device=hardware.device), plan)
    network.place(hardware.device)

    def timed_step() -> float:
        start = time.perf_counter()
        with hardware.autocast():
            loss = network(images).float().square().mean()
        loss.backward()
        loss.item()  # waits for the GPU
        return time.perf_counter() - start

    timed_step()
    times = [timed_step()]
    while sum(times) < _TIMED_SECONDS:
        times.append(timed_step())
    seconds = min(times) * batch_size / patches / trainer.world_size
    return Cost(count_parameters(network)["trainable"], flops, seconds)
