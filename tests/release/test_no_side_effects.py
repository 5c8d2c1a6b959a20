"""Importing and calling the library leaves the user's process as it was."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import gc, json, logging, os, signal, sys, threading

import matplotlib, monai, numpy, pytorch_lightning, torch, torch._dynamo  # theirs is not ours

def state():
    return {
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "threads": torch.get_num_threads(),
        "signals": {n.name: repr(signal.getsignal(n)) for n in signal.Signals},
        "hooks": repr([sys.excepthook, threading.excepthook, sys.stdout.write, sys.stderr.write]),
        "collector": gc.get_threshold(),
        "logging": [
            (logger.level, len(logger.handlers))
            for logger in map(logging.getLogger, (None, "segexp", "pytorch_lightning"))
        ],
        "backends": [torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()],
        "random": [torch.get_rng_state().sum().item(), numpy.random.get_state()[1].sum().item()],
        "figures": repr(sorted(dict.items(matplotlib.rcParams), key=lambda item: item[0])),
        "allocator": [name for name in looked_up if name == "mallopt"],
    }

looked_up = []
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and looked_up.append(details[1]))
before = state()
import segexp

run = segexp.fit(*sys.argv[2:])
segexp.load_run(run.path).predict(sys.argv[1])
print(json.dumps([before, state()]))
"""


def test_training_and_predicting_change_nothing_process_wide(tiny, small_acdc, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    Path(".env").write_text("SYNAPSE_ROOT=somewhere\n")
    scan = next(small_acdc.glob("testing/*/*frame01.nii.gz"))
    command = [sys.executable, "-c", PROGRAM, scan, *tiny, "trainer.max_steps=3", "logger=wandb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout.splitlines()[-1])
    assert after == before
