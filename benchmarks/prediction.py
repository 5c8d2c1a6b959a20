"""`segexp predict` as a whole command: the time for 10 ACDC volumes, and the memory for a large CT.

    python benchmarks/prediction.py ACDC RUN [--maps] [--ct-spacing-mm MM]

RUN is a finished ACDC run. The CT is synthetic noise of 512 x 512 x 200, and its network is RUN's
with 9 classes and random weights. Those find structures everywhere, which costs the most memory.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch

from segexp.models.build import build_network
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import RunFolder
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec


def predict(run, source, output, *options):
    """Wall seconds, CPU seconds and peak resident gigabytes of one command."""
    arguments = [f"run={run}", f"input={source}", f"output={output}", *options]
    start = time.perf_counter()
    command = [sys.executable, "-m", "segexp", "predict", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("predict failed.")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit_bytes / 1e9


def write_ct_run(source, folder, spacing_mm):
    checkpoint = read_checkpoint(RunFolder(source).checkpoint)
    record = checkpoint["segexp"]
    record["plan"].update(
        classes={label: f"organ{label}" for label in range(1, 9)},
        intensity=[{"method": "window", "window_hu": [-125, 275], "hounsfield": True}],
        spacing_mm=spacing_mm,
        cardiac=False,
    )
    network = build_network(TrainSpec.parse(record["config"]), Plan.parse(record["plan"]), seed=0)
    checkpoint["state_dict"] = {f"network.{k}": v for k, v in network.state_dict().items()}
    RunFolder(folder).checkpoint.parent.mkdir(parents=True)
    torch.save(checkpoint, RunFolder(folder).checkpoint)


def write_ct(path):
    hounsfield = np.random.default_rng(0).integers(-1000, 400, (200, 512, 512), np.int16)
    nib.save(nib.Nifti1Image(hounsfield.T, np.diag([-0.75, 0.75, 2.5, 1])), path)


def report(title, measures):
    seconds, cpu_seconds, peak_gb = map(median, zip(*measures, strict=True))
    print(f"{title:<40} {seconds:6.2f} s, {cpu_seconds:6.2f} CPU-s, {peak_gb:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("acdc", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="of the ACDC command")
    parser.add_argument("--ct-spacing-mm", type=float, default=1.5, help="0.75 keeps 512 x 512")
    parser.add_argument("--maps", action="store_true", help="add the CT's maps: 2 GB of disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        scans, output, ct_run = (Path(scratch, name) for name in ("scans", "output", "run"))
        scans.mkdir()
        for path in sorted(arguments.acdc.rglob("patient???_frame??.nii.gz"))[:10]:
            shutil.copy(path, scans)
        measures = [predict(arguments.run, scans, output) for _ in range(arguments.repeats)]
        report(f"{len(list(scans.iterdir()))} ACDC volumes, median of {len(measures)}", measures)

        ct = Path(scratch, "ct.nii")
        write_ct(ct)
        write_ct_run(arguments.run, ct_run, arguments.ct_spacing_mm)
        options = ("probabilities=true", "uncertainty=true") if arguments.maps else ()
        report("512 x 512 x 200, 9 classes (synthetic)", [predict(ct_run, ct, output, *options)])


if __name__ == "__main__":
    main()
