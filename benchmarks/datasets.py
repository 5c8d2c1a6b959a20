"""Time and peak memory of getting data into a run. Every figure is of a fresh process.

python benchmarks/datasets.py preprocess ACDC        cold and warm, for every patient
python benchmarks/datasets.py scaling ACDC           as it is, against ten distinct copies
python benchmarks/datasets.py standin BTCV_LABELS    synthetic CT on Synapse's real label volumes

Generated data stays in --work for the next call. Caches and runs start empty every time.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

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
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    last_line = child.stdout.read().strip().rpartition("\n")[2]
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{title} failed: {last_line}")
    print(
        f"{title}: {time.perf_counter() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU), peak memory {usage.ru_maxrss / 1024:.0f} MB",
        *[last_line] * ("after imports" in last_line),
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
    benchmarks = {one.__name__: one for one in (preprocess, scaling, standin)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("source", type=Path)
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
