"""CPU time to read each format, against its library's bare call on the same files.

python benchmarks/reading.py            synthetic scans, small and large
python benchmarks/reading.py DATA       also the real files of SEGEXP_TEST_DATA

Each figure is the least of several turns, in which the two calls alternate.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from segexp.data.conventions.finding import find
from segexp.data.scans import read_image, read_labels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from formats.generated_files import save_dicom, save_itk, series

AFFINE = np.diag([-0.8, -0.8, 2.5, 1])


def nibabel_call(path):
    return np.asarray(nib.load(path, mmap=False).dataobj)


def itk_call(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def pillow_call(path):
    return np.asarray(Image.open(path))


def h5py_call(path):
    with h5py.File(path) as file:
        return file["image"][()]


def numpy_call(path):
    return np.load(path)["image"]


def pydicom_call(*paths):
    """Neither ordered nor rescaled."""
    return np.stack([pydicom.dcmread(path).pixel_array for path in paths])


def contours_call(path):
    """The points alone, not yet a mask."""
    rois = pydicom.dcmread(path).ROIContourSequence
    return [np.array(one.ContourData) for roi in rois for one in roi.ContourSequence]


def compare(title, ours, bare):
    seconds, deadline = [], time.process_time() + 1
    while len(seconds) < 4 or time.process_time() < deadline:
        seconds.append([timed(ours), timed(bare)])
    own_ms, bare_ms = 1000 * np.min(seconds, axis=0)
    print(f"| {title} | {own_ms:.3g} | {bare_ms:.3g} | {own_ms / bare_ms:.2f} |", flush=True)


def compare_images(title, paths, bare):
    compare(title, partial(read_image, paths), partial(bare, *paths))


def timed(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def texture(shape):
    noise = np.random.default_rng(0).normal(500, 200, shape).astype(np.float32)
    return ndimage.uniform_filter(noise, 3).astype(np.int16)


def synthetic_volumes(folder, shape):
    array, size = texture(shape), " x ".join(map(str, shape))
    nib.save(nib.Nifti1Image(array, AFFINE), folder / "a.nii.gz")
    np.savez(folder / "a.npz", image=array.T)
    with h5py.File(folder / "a.h5", "w") as file:
        file["image"] = array.T
    save_itk(folder / "a.nrrd", array, AFFINE)
    save_itk(folder / "a.mha", array, AFFINE)
    calls = {"nii.gz": nibabel_call, "npz": numpy_call, "h5": h5py_call}
    for suffix, bare in (calls | {"nrrd": itk_call, "mha": itk_call}).items():
        compare_images(f".{suffix}, {size}", [folder / f"a.{suffix}"], bare)
    slices = save_dicom(folder / size, series(array, AFFINE, intercept=-1024))
    compare_images(f"DICOM, {size}", slices, pydicom_call)


def synthetic_pictures(folder, side):
    picture = Image.fromarray(texture((side, side, 3)).astype(np.uint8))
    for suffix in ("png", "jpg", "tif", "bmp", "gif"):
        picture.convert("L" if suffix == "gif" else "RGB").save(path := folder / f"a.{suffix}")
        compare_images(f".{suffix}, {side} x {side}", [path], pillow_call)


def real_files(data):
    for name, bare in (
        ("pictures/chest-xray/images/MCUCXR_0003_0.png", pillow_call),
        ("pictures/retina/images/21_training.tif", pillow_call),
        ("nrrd/CTChest4.nrrd", itk_call),
        ("nrrd/3DCT_lung_baseline_small.mha", itk_call),
    ):
        compare_images(Path(name).name, [data / name], bare)
    for name in ("sarcoma/STS_002/CT/image", "jpeg2000-ct", "cine"):
        (scan,) = find(data / "dicom" / name, [])
        compare_images(name, scan.files, pydicom_call)
    for name, bare in (
        ("pictures/retina/1st_manual/21_manual1.gif", pillow_call),
        ("pictures/chest-xray/masks/MCUCXR_0003_0.png", pillow_call),
        ("nrrd/Segmentation.seg.nrrd", itk_call),
        ("nrrd/SegmentationOverlapping.seg.nrrd", itk_call),
    ):
        path = data / name
        compare(f"Labels: {path.name}", partial(read_labels, path), partial(bare, path))
    folder = data / "dicom/sarcoma/STS_002/CT"
    path, image = folder / "mask/RS.dcm", read_image([folder / "image"])
    compare(
        "Labels: RTSTRUCT", partial(read_labels, path, like=image), partial(contours_call, path)
    )
    files = list((folder / "image").iterdir())
    compare(
        "Finding the series among 48 files",
        partial(find, folder / "image", []),
        lambda: [pydicom.dcmread(f, stop_before_pixels=True).SeriesInstanceUID for f in files],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", type=Path)
    data = parser.parse_args().data
    print("| File | segexp, ms | Bare call, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for shape in ((256, 216, 10), (512, 512, 100)):
            synthetic_volumes(Path(folder), shape)
        for side in (512, 2048):
            synthetic_pictures(Path(folder), side)
    if data:
        real_files(data)


if __name__ == "__main__":
    main()
