"""Time Charmchi's four uniform layers against the same layers as dense convolutions.

python benchmarks/uniform_layers.py [--clock cpu] [--accelerator cpu]

The layers are fixed and come first, so even training runs only their forward pass. The times
include their activations and pooling. Exits with 1 if the layers are not five times faster.
"""

import argparse
import statistics
import sys
import time

import torch
from torch import nn

from segexp import UNet
from segexp.hardware import Hardware

BATCH, SIDE, REPEATS, TARGET = 16, 192, 5, 5


def milliseconds(module, hardware, clock):
    module.to(hardware.device, memory_format=torch.channels_last)
    images = torch.randn(BATCH, 1, SIDE, SIDE, device=hardware.device)
    times = []
    with torch.no_grad(), hardware.autocast():
        for _ in range(REPEATS + 1):
            start = clock()
            module(images)
            torch.get_device_module(hardware.device).synchronize()
            times.append(1000 * (clock() - start))
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--accelerator", choices=["auto", "cpu", "gpu"], default="auto")
    options = parser.parse_args()
    clock = time.process_time if options.clock == "cpu" else time.perf_counter
    fast = UNet(depth=2, norm="none", uniform_layers=4, uniform_weight="literal").encoder
    dense = UNet(depth=2, norm="none").encoder
    dense.load_state_dict(fast.state_dict())
    pairs = {
        "the four layers": (nn.Sequential(*dense.levels), nn.Sequential(*fast.levels)),
        "and writing out both lateral maps": (dense, fast),
    }
    speedups = []
    for hardware in {Hardware.choose(options.accelerator, kind): 0 for kind in ("fp32", "auto")}:
        print(f"{hardware}; a batch of {BATCH} slices of {SIDE} x {SIDE}")
        for name, pair in pairs.items():
            dense_ms, fast_ms = (milliseconds(module, hardware, clock) for module in pair)
            speedups.append(dense_ms / fast_ms)
            print(
                f"  {name:<35} dense {dense_ms:7.2f} ms, uniform {fast_ms:6.2f} ms: "
                f"{speedups[-1]:.1f} times faster"
            )
    return int(min(speedups[::2]) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
