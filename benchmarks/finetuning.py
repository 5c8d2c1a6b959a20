"""Fine-tuning an ACDC run on five of its validation patients, with their blood darkened.

python benchmarks/finetuning.py ACDC RUN

RUN was trained on fold 0. Its other eleven validation patients, shifted alike, are scored.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from robustness import rewrite

import segexp
from segexp.data.dataset import open_dataset
from segexp.specs.data import DataSpec

STEPS = (1, 5, 30, 300)


def darkened(image):
    """Values above the brightest fifth's threshold keep a tenth of their excess."""
    knee = np.quantile(image, 0.8)
    return np.minimum(image, knee + (image - knee) / 10).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("acdc")
    parser.add_argument("run")
    options = parser.parse_args()
    dataset = open_dataset(DataSpec(name="acdc", root=options.acdc))
    patients = dataset.split.patients["val"]
    split = {"train": patients[::3][:5]}
    split["val"] = [patient for patient in patients if patient not in split["train"]]
    with tempfile.TemporaryDirectory() as scratch:
        root, source, scores = Path(scratch, "shifted"), segexp.load_run(options.run), []
        for case in dataset.cases("val"):
            shifted = root / case.patient / case.images[0].name
            rewrite(case.images[0], shifted, darkened)
            for file in (case.label, case.label.with_name("Info.cfg")):
                shutil.copyfile(file, shifted.with_name(file.name))
            if case.patient in split["val"]:
                labels, truth = source.predict(shifted), nib.load(case.label).get_fdata()
                scores.append(segexp.score(labels, truth, classes=dataset.plan.classes))
        print(f"Untouched: Dice {pd.concat(scores)['dice'].mean():.4f}")
        (root / "split.json").write_text(json.dumps(split))
        data = "data=acdc", f"data.root={root}", f"data.split={root / 'split.json'}"
        start = "init=finetune", f"init.weights={options.run}"
        quiet = f"output_dir={scratch}", "logger=none", "trainer.validations=0"
        for steps in STEPS:
            run = segexp.fit(*data, *start, *quiet, f"trainer.max_steps={steps}")
            print(f"{steps} steps: Dice {run.read_summary().scores['val'].mean_dice:.4f}")


if __name__ == "__main__":
    main()
