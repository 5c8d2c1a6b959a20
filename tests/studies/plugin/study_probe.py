"""A user's own downsampling, which tells on the process that trains it, and can make it fail."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from segexp.models.sampling import MaxPool


class Probe(MaxPool):
    """Max pooling times `gain`. `fates` maps `g<gain>` to what befalls the last rank."""

    def __init__(self, in_channels, level_channels, gain, diary, fates):
        super().__init__(in_channels, level_channels)
        self.gain, self.diary, self.fate = gain, diary, fates.get(f"g{gain}")

    def forward(self, x):
        if self.training and x.device.type == "cpu" and _is_a_run():
            ranks = torch.distributed
            rank, size = (
                (ranks.get_rank(), ranks.get_world_size()) if ranks.is_initialized() else (0, 1)
            )
            if self.diary:
                entry = {"gain": self.gain, "rank": rank, "slices": len(x), "pid": os.getpid()}
                entry |= {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "at": time.time()}
                with Path(self.diary, "diary.jsonl").open("a") as diary:
                    diary.write(json.dumps(entry) + "\n")
            if rank == size - 1:
                self._meet_fate()
        return super().forward(x) * self.gain

    def _meet_fate(self):
        if self.fate == "raise":
            raise MemoryError("made to fail")
        if self.fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fate == "dawdle":
            time.sleep(0.1)


def _is_a_run():
    """And not the study's own look at the network."""
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "training_step":
        frame = frame.f_back
    return frame is not None
