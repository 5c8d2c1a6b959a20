"""Dice on real ACDC, fold 0, when its files are made awkward. Further arguments go to `train`.

python benchmarks/robustness.py clean ACDC
python benchmarks/robustness.py spikes ACDC     extreme voxels in training and validation scans
python benchmarks/robustness.py ignore ACDC     two of every three training slices unannotated
python benchmarks/robustness.py classes ACDC    myocardium and left ventricle, as plain classes
python benchmarks/robustness.py regions ACDC    the same, as the ventricle with and without its wall

Each class is scored from the run's label maps against the untouched labels.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

import segexp
from segexp.data.dataset import open_dataset
from segexp.specs.data import DataSpec

IGNORE = 4
LEFT_HEART = {
    "classes": {"background": 0, "myo": 2, "lv": 3},
    "regions": {"background": 0, "lv_with_myo": [2, 3], "lv": 3},
}


def rewrite(source, target, change):
    nifti = nib.load(source)
    array = change(np.asarray(nifti.dataobj).astype(np.float32))
    target.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, None, nifti.header, dtype=array.dtype), target)


def with_spikes(image, rng):
    """A corner block of 144 voxels, and 20 single ones anywhere, of either sign."""
    image[:12, :12, rng.integers(image.shape[2])] = 32767
    image[tuple(rng.integers(image.shape, size=(20, 3)).T)] = rng.choice([-32768, 32767], 20)
    return image


def sparse(labels, rng):
    labels[..., np.arange(labels.shape[2]) % 3 != rng.integers(3)] = IGNORE
    return labels


def write_copy(kind, dataset, root):
    """Returns the overrides that train on it."""
    rng, training = np.random.default_rng(0), dataset.cases("train")
    for case in dataset.cases("train") + dataset.cases("val"):
        (image,), label = case.images, case.label
        if kind in LEFT_HEART:
            rewrite(image, root / "images" / image.name, lambda array: array)
            rewrite(label, root / "labels" / image.name, lambda array: array * (array > 1))
            continue
        folder = root / case.patient
        rewrite(
            image, folder / image.name, lambda a: with_spikes(a, rng) if kind == "spikes" else a
        )
        thinned = kind == "ignore" and case in training
        rewrite(label, folder / label.name, lambda a, s=thinned: sparse(a, rng) if s else a)
        shutil.copyfile(label.with_name("Info.cfg"), folder / "Info.cfg")
    # Spikes make two patients' identical scans differ, which would move the folds.
    (root / "split.json").write_text(json.dumps(dataset.split.patients))
    split = f"data.split={root / 'split.json'}"
    if kind not in LEFT_HEART:
        return ["data=acdc", split, *[f"data.ignore_label={IGNORE}"] * (kind == "ignore")]
    (root / "dataset.json").write_text(json.dumps({"labels": LEFT_HEART[kind]}))
    return ["data=folder", split, "scoring.largest_component=true"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["clean", "spikes", "ignore", *LEFT_HEART])
    parser.add_argument("acdc", type=Path)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "segexp-awkward")
    options, overrides = parser.parse_known_args()
    dataset = open_dataset(DataSpec(name="acdc", root=str(options.acdc)))
    root = options.work / options.kind
    data = write_copy(options.kind, dataset, root)
    place = f"data.root={root}", f"output_dir={options.work / 'outputs'}", f"study={options.kind}"
    run = segexp.fit(*data, *place, "logger=none", *overrides)

    segmenter, scores = segexp.load_run(run.path), []
    classes = {2: "myo", 3: "lv"} if options.kind in LEFT_HEART else dataset.plan.classes
    for case in dataset.cases("val"):
        folder = root / ("images" if options.kind in LEFT_HEART else case.patient)
        pred = segmenter.predict(folder / case.images[0].name)
        scores.append(segexp.score(pred, nib.load(case.label).get_fdata(), classes=classes))
    dice = pd.concat(scores).groupby("class")["dice"].mean()
    print(f"{options.kind}: mean Dice {dice.mean():.4f}", dice.round(4).to_dict())


if __name__ == "__main__":
    main()
