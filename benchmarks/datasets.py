"""Time and peak memory of getting data into a run. Every figure is of a fresh process.

python benchmarks/datasets.py preprocess ACDC        cold and warm, for every patient
python benchmarks/datasets.py scaling ACDC           as it is, against ten distinct copies
python benchmarks/datasets.py standin BTCV_LABELS    synthetic CT on Synapse's real label volumes
python benchmarks/datasets.py check                  `check` on 3,000 small synthetic cases

Generated data stays in --work for the next call. Caches and runs start empty every time.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from timing import time_python

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from data.awkward_scans import body
from generated_synapse import HOUNSFIELD

PREPROCESS = """
import sys, time
from segexp.cli.compose import configure
from segexp.data.cache import cached_cases
from segexp.data.dataset import open_dataset

spec = configure(*sys.argv[1:]).data
start, cpu_start = time.perf_counter(), time.process_time()
dataset = open_dataset(spec)
cases = cached_cases(dataset, dataset.cases("all"))
seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
print(f"{len(cases)} cases in {seconds:.2f} s ({cpu_seconds:.2f} s of CPU) after imports")
"""


def measure(title, *arguments):
    timing = time_python(*arguments)
    print(
        f"{title}: {timing.seconds:.1f} s ({timing.cpu_seconds:.1f} s of CPU), "
        f"peak memory {timing.peak_mb:.0f} MB",
        *[timing.last_line] * ("after imports" in timing.last_line),
        sep="; ",
        flush=True,
    )


def train(title, scratch, steps, *overrides):
    options = (f"trainer.max_steps={steps}", "trainer.validations=1", "logger=none")
    measure(title, "-m", "segexp.train", *overrides, *options, f"output_dir={scratch}")


def preprocess(options, scratch):
    for title in ("cold", "warm"):
        measure(title, "-c", PREPROCESS, "data=acdc", f"data.root={options.source}")


def scaling(options, scratch):
    for copies in (1, 10):
        root = generated(options.work / f"acdc-x{copies}", copy_patients, options.source, copies)
        data, patients = ("data=acdc", f"data.root={root}"), len(list(root.iterdir()))
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        measure(f"{patients} patients, preprocess", "-c", PREPROCESS, *data)
        train(f"{patients} patients, train and score", scratch, options.steps, *data)


def standin(options, scratch):
    root = generated(options.work / "synapse", paint_scans, options.source)
    data = ("data=synapse", f"data.root={root}", "test=true")
    train("synthetic Synapse: preprocess, train, score val and test", scratch, options.steps, *data)


def check(options, scratch):
    root = generated(options.work / "small", write_small_cases, 3000)
    for title in ("cold", "warm"):
        measure(
            title, "-m", "segexp.check", "data=folder", f"data.root={root}", f"output={scratch}"
        )


def generated(root, write, *arguments):
    if not root.exists():
        partial = root.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        write(partial, *arguments)
        partial.rename(root)
    return root


def save(path, array, header):
    path.parent.mkdir(parents=True, exist_ok=True)
    nifti = nib.Nifti1Image(array, None, header, dtype=array.dtype)
    path.write_bytes(igzip.compress(nifti.to_bytes(), compresslevel=1))


def copy_patients(root, acdc, copies):
    """A corner voxel differs in each copy, so that no two share a cache entry."""
    for index, info in enumerate(sorted(acdc.glob("training/*/Info.cfg"))):
        names = [f"patient{index * copies + copy + 1:04d}" for copy in range(copies)]
        for path in info.parent.glob("*_frame??.nii.gz"):
            nifti, frame = nib.load(path), path.name.split("_")[1].removesuffix(".nii.gz")
            array = np.asarray(nifti.dataobj).copy()
            for copy, name in enumerate(names):
                array[0, 0, 0], array[1, 0, 0] = copy, index
                save(root / name / f"{name}_{frame}.nii.gz", array, nifti.header)
                labels = path.with_name(path.name.replace(".nii", "_gt.nii"))
                shutil.copyfile(labels, root / name / f"{name}_{frame}_gt.nii.gz")
                shutil.copyfile(info, root / name / info.name)


def write_small_cases(root, count):
    header = nib.Nifti1Image(np.zeros((1, 1, 1)), np.diag([1.5, 1.5, 4, 1])).header
    for seed in range(count):
        for folder, array in zip(("images", "labels"), body(seed, shape=(64, 64, 6)), strict=True):
            save(root / folder / f"case{seed:04d}.nii.gz", array, header)


def paint_scans(root, label_folder):
    """Each organ's typical HU with noise, inside an oval of fat."""
    for seed, path in enumerate(sorted(label_folder.glob("label*.nii.gz"))):
        nifti, rng = nib.load(path), np.random.default_rng(seed)
        labels = np.asarray(nifti.dataobj)
        x, y = np.meshgrid(*(np.linspace(-1, 1, side) for side in labels.shape[:2]), indexing="ij")
        air = np.hypot(x / 0.95, y / 0.75) > 1
        image = np.empty(labels.shape, np.int16, order="F")
        for index, organs in enumerate(np.moveaxis(labels, -1, 0)):
            clean = np.where(air & (organs == 0), -1000, np.take(HOUNSFIELD, organs))
            image[..., index] = clean + 15 * rng.standard_normal(air.shape, np.float32)
        save(root / "img" / path.name.replace("label", "img"), image, nifti.header)
        (root / "label").mkdir(exist_ok=True)
        shutil.copyfile(path, root / "label" / path.name)


def main():
    benchmarks = {one.__name__: one for one in (preprocess, scaling, standin, check)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("source", type=Path, nargs="?")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir()) / "segexp-datasets"
    )
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        os.environ["SEGEXP_CACHE"] = str(Path(scratch) / "cache")
        benchmarks[options.benchmark](options, Path(scratch))


if __name__ == "__main__":
    main()
