"""All of segexp's metrics against MONAI's HD95 alone, in CPU seconds on one thread.

    OMP_NUM_THREADS=1 python benchmarks/scoring.py DATA_DIR [--noise-organs N]

DATA_DIR holds `btcv-labels/` and `acdc/training/`. The references are real; the predictions are
synthetic, made from them. MONAI is handed ready one-hot tensors, outside its time.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance
from timing import stopwatch

import segexp
from segexp.metrics.pixel import PixelMetrics

ORGANS = (8, 4, 3, 2, 6, 11, 1, 7)


def read(path):
    image = nib.load(path)
    labels = np.ascontiguousarray(np.asarray(image.dataobj).T, np.uint8)
    return labels, [float(mm) for mm in image.header.get_zooms()[::-1]]


def shifted_with_blobs(truth, labels, shift, radius, rng):
    """The reference moved by `shift` voxels, with three stray balls of each label."""
    pred = np.roll(truth, shift, axis=(0, 1, 2))
    offsets = np.indices(2 * np.array(radius) + 1).reshape(3, -1).T - radius
    ball = offsets[((offsets / radius) ** 2).sum(axis=1) <= 1]
    for label in np.repeat(labels, 3):
        centre = rng.integers(radius, np.subtract(truth.shape, radius))
        pred[tuple((centre + ball).T)] = label
    return pred


def noise(truth, labels, rng):
    return np.array([0, *labels], np.uint8)[rng.integers(len(labels) + 1, size=truth.shape)]


def timed(work, repeats):
    seconds = []
    for _ in range(repeats):
        with stopwatch() as timing:
            result = work()
        seconds.append(timing.cpu_seconds)
    return min(seconds), result


def monai_hd95(pred, truth, spacing_mm, label, repeats):
    masks = [torch.from_numpy(labels == label)[None, None].float() for labels in (pred, truth)]
    return timed(
        lambda: compute_hausdorff_distance(
            *masks, include_background=True, percentile=95, spacing=spacing_mm
        ).item(),
        repeats,
    )


def compare(title, pred, truth, spacing_mm, labels, repeats):
    classes = {label: str(label) for label in labels}
    ours, frame = timed(lambda: segexp.score(pred, truth, spacing_mm, classes), repeats)
    seconds, hd95_mm = zip(
        *(monai_hd95(pred, truth, spacing_mm, label, repeats) for label in labels), strict=True
    )
    gap_mm = np.abs(frame.hd95_mm.to_numpy() - hd95_mm).max()
    print(
        f"{title:<44} segexp {ours:7.3f} s   MONAI {sum(seconds):8.3f} s   "
        f"ratio 1/{sum(seconds) / ours:<5.1f} HD95 differs by {gap_mm:.0e} mm",
        flush=True,
    )


def pixel_metrics(n_classes, slices, side, volumes):
    generator = torch.Generator().manual_seed(0)
    truth = torch.randint(n_classes, (slices, side, side), generator=generator)
    probabilities = (4 * torch.randn(slices, n_classes, side, side, generator=generator)).softmax(1)

    def stream():
        metrics = PixelMetrics(n_classes)
        for _ in range(volumes):
            metrics.update(probabilities, truth)
        return metrics.compute()

    title = f"Pixel metrics, {volumes * truth.numel() / 1e6:.0f} M pixels x {n_classes} classes"
    print(f"{title:<44} segexp {timed(stream, 2)[0]:7.3f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir", type=Path)
    parser.add_argument(
        "--noise-organs",
        type=int,
        default=len(ORGANS),
        help="organs to score in the noise-like CT; all of them take MONAI minutes",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)

    heart, heart_mm = read(
        arguments.data_dir / "acdc/training/patient002/patient002_frame01_gt.nii.gz"
    )
    pred = shifted_with_blobs(heart, (1, 2, 3), (0, 1, 2), (1, 3, 3), rng)
    compare("ACDC, shifted with blobs", pred, heart, heart_mm, (1, 2, 3), 5)
    compare("ACDC, noise", noise(heart, (1, 2, 3), rng), heart, heart_mm, (1, 2, 3), 2)

    ct, ct_mm = read(arguments.data_dir / "btcv-labels/label0008.nii.gz")
    for shift in ((1, 2, 3), (2, 6, 8)):
        pred = shifted_with_blobs(ct, ORGANS, shift, (2, 6, 6), rng)
        compare(f"CT, shifted by {shift} with blobs", pred, ct, ct_mm, ORGANS, 2)
    compare("CT, all predicted as liver", np.full_like(ct, 6), ct, ct_mm, (6,), 1)
    if organs := ORGANS[: arguments.noise_organs]:
        compare(
            f"CT, noise, {len(organs)} of 8 organs", noise(ct, ORGANS, rng), ct, ct_mm, organs, 1
        )

    pixel_metrics(n_classes=4, slices=10, side=236, volumes=32)
    pixel_metrics(n_classes=14, slices=16, side=512, volumes=24)


if __name__ == "__main__":
    main()
