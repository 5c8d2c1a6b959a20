"""Preprocessing and prediction on ACDC as whole commands, side by side with nnU-Net's 2D plan.

python -m venv ENV && ENV/bin/pip install nnunetv2
python benchmarks/against_nnunet.py ACDC ENV

Prediction takes as long whatever the weights, so both networks are all but untrained. nnU-Net runs
without mirroring, and on every core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from datasets import PREPROCESS

import segexp
from segexp.data.dataset import open_dataset
from segexp.data.scans import usable_cores
from segexp.specs.data import DataSpec

VOLUMES = 10
UNTRAINED_NNUNET = """
import shutil, torch
from nnunetv2.run.run_training import get_trainer_from_args

trainer = get_trainer_from_args("1", "2d", 0, device=torch.device("cpu"))
trainer.initialize()
trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
source, target = trainer.preprocessed_dataset_folder_base, trainer.output_folder_base
shutil.copy(f"{source}/dataset.json", target)
shutil.copy(f"{source}/nnUNetPlans.json", f"{target}/plans.json")
"""


def timed(*command):
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def link_as_nnunet_raw(cases, folder):
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (folder / name).mkdir(parents=True)
    for index, case in enumerate(cases):
        (folder / f"labelsTr/{case.name}.nii.gz").symlink_to(case.label)
        for name in ("imagesTr", "imagesTs") if index < VOLUMES else ("imagesTr",):
            (folder / name / f"{case.name}_0000.nii.gz").symlink_to(case.images[0])
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "rv": 1, "myo": 2, "lv": 3},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def show(job, ours, theirs):
    print(f"{job}: segexp {ours:.1f} s, nnU-Net {theirs:.1f} s, {theirs / ours:.1f} times as fast")


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("acdc", type=lambda text: Path(text).resolve())
    parser.add_argument("environment", type=Path)
    options = parser.parse_args()
    programs, cores = options.environment / "bin", usable_cores()
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        os.environ[name] = str(scratch / name)
    raw, data = scratch / "nnUNet_raw/Dataset001_ACDC", ("data=acdc", f"data.root={options.acdc}")
    cases = open_dataset(DataSpec(name="acdc", root=str(options.acdc))).cases("all")
    link_as_nnunet_raw(cases, raw)

    os.environ["SEGEXP_CACHE"] = str(scratch / "cache")
    plan = ("-d", 1, "-c", "2d", "-npfp", cores, "-np", cores)
    show(
        f"Plan and preprocess {len(cases)} scans",
        timed(sys.executable, "-c", PREPROCESS, *data),
        timed(programs / "nnUNetv2_plan_and_preprocess", *plan),
    )

    run = segexp.fit(*data, "trainer.max_steps=100", "logger=none", f"output_dir={scratch}")
    timed(programs / "python", "-c", UNTRAINED_NNUNET)
    ours = (f"run={run.path}", f"input={raw / 'imagesTs'}", f"output={scratch / 'ours'}")
    theirs = ("-i", raw / "imagesTs", "-o", scratch / "theirs", "-d", 1, "-c", "2d", "-f", 0)
    cheapest = ("--disable_tta", "-device", "cpu", "-npp", 1, "-nps", 1)
    show(
        f"Predict {VOLUMES} volumes",
        timed(sys.executable, "-m", "segexp.predict", *ours, "accelerator=cpu"),
        timed(programs / "nnUNetv2_predict", *theirs, *cheapest),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
