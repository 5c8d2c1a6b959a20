"""`segexp predict` as a whole command: 10 ACDC volumes, and the time and memory for a large CT.

    python benchmarks/prediction.py ACDC RUN [--maps] [--tiny] [--classes N] [--slices N]

RUN is a finished ACDC run. The CT is synthetic noise of 512 x 512, and its network is RUN's with
random weights. Those find structures everywhere, which costs the most time and memory.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch
from timing import time_python

from segexp.models.build import build_network
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import RunFolder
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec


def predict(run, source, output, *options):
    arguments = [f"run={run}", f"input={source}", f"output={output}", *options]
    return time_python("-m", "segexp", "predict", *arguments)


def write_ct_run(source, folder, spacing_mm, classes, tiny):
    checkpoint = read_checkpoint(RunFolder(source).checkpoint)
    record = checkpoint["segexp"]
    record["plan"].update(
        classes={label: f"organ{label}" for label in range(1, classes + 1)},
        intensity=[{"method": "window", "window_hu": [-125, 275], "hounsfield": True}],
        spacing_mm=spacing_mm,
        cardiac=False,
    )
    record["config"]["init"]["heads"] = "scheme"
    record["config"]["scoring"]["largest_component"] = False
    if tiny:
        record["config"]["model"].update(channels=8, depth=3)
    network = build_network(TrainSpec.parse(record["config"]), Plan.parse(record["plan"]), seed=0)
    checkpoint["state_dict"] = {f"network.{k}": v for k, v in network.state_dict().items()}
    RunFolder(folder).checkpoint.parent.mkdir(parents=True)
    torch.save(checkpoint, RunFolder(folder).checkpoint)


def write_ct(path, slices):
    hounsfield = np.random.default_rng(0).integers(-1000, 400, (slices, 512, 512), np.int16)
    nib.save(nib.Nifti1Image(hounsfield.T, np.diag([-0.75, 0.75, 2.5, 1])), path)


def report(title, timings):
    measures = ((one.seconds, one.cpu_seconds, one.peak_mb / 1024) for one in timings)
    seconds, cpu_seconds, peak_gb = map(median, zip(*measures, strict=True))
    print(f"{title:<44} {seconds:6.2f} s, {cpu_seconds:6.2f} CPU-s, {peak_gb:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("acdc", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="of the ACDC command")
    parser.add_argument("--ct-spacing-mm", type=float, default=1.5, help="0.75 keeps 512 x 512")
    parser.add_argument("--classes", type=int, default=8, help="besides the background")
    parser.add_argument("--slices", type=int, default=200)
    parser.add_argument("--tiny", action="store_true", help="8 channels and 3 levels for the CT")
    parser.add_argument("--maps", action="store_true", help="add the CT's maps: 2 GB of disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        scans, output, ct_run = (Path(scratch, name) for name in ("scans", "output", "run"))
        scans.mkdir()
        for path in sorted(arguments.acdc.rglob("patient???_frame??.nii.gz"))[:10]:
            shutil.copy(path, scans)
        if timings := [predict(arguments.run, scans, output) for _ in range(arguments.repeats)]:
            report(f"{len(list(scans.iterdir()))} ACDC volumes, median of {len(timings)}", timings)

        ct, slices, classes = Path(scratch, "ct.nii"), arguments.slices, arguments.classes
        write_ct(ct, slices)
        write_ct_run(arguments.run, ct_run, arguments.ct_spacing_mm, classes, arguments.tiny)
        options = ["probabilities=true", "uncertainty=true"] * arguments.maps
        timing = predict(ct_run, ct, Path(scratch, "ct"), "check_intensities=false", *options)
        report(f"512 x 512 x {slices}, {classes + 1} classes (synthetic)", [timing])


if __name__ == "__main__":
    main()
