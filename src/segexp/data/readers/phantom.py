"""Synthetic short-axis hearts, written in ACDC's layout and read by the ACDC reader."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter

from segexp.data.readers.acdc import Acdc
from segexp.data.readers.base import Case, Reader
from segexp.data.survey import generated_once
from segexp.errors import UserError
from segexp.seeds import random_stream

TRAINING_PATIENTS, TESTING_PATIENTS = 30, 5
_FRAMES = {"ED": 1, "ES": 9}


@dataclass(frozen=True)
class Heart:
    cavity_mm: float
    wall_mm: float
    rv_scale: float
    contraction: float  # the cavity's radius at ES over that at ED


GROUPS = {
    "NOR": Heart(24, 8, 1.0, 0.65),
    "DCM": Heart(32, 6.5, 0.9, 0.9),
    "HCM": Heart(21, 14, 0.9, 0.55),
    "MINF": Heart(28, 7, 0.95, 0.8),
    "RV": Heart(22, 7.5, 1.35, 0.7),
}


class Phantom(Acdc):
    cohort = None
    named_splits = Reader.named_splits
    default_steps = 300
    synthetic = True

    def find_cases(self) -> list[Case]:
        if self.spec.root:
            raise UserError(
                "data.root was given, but not whose data it is. "
                "Add data=acdc, data=synapse or data=folder."
            )
        return super().find_cases()

    @property
    def root(self) -> Path:
        return generated_once("phantom", Path(__file__), write_phantom)


def write_phantom(
    root: Path, training: int = TRAINING_PATIENTS, testing: int = TESTING_PATIENTS
) -> None:
    for number in range(1, training + testing + 1):
        subset = "training" if number <= training else "testing"
        _write_patient(root / subset / f"patient{number:03d}", number)


def _write_patient(folder: Path, number: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    group = list(GROUPS)[number % len(GROUPS)]
    info = {**_FRAMES, "Group": group, "NbFrame": 20}
    (folder / "Info.cfg").write_text("".join(f"{key}: {value}\n" for key, value in info.items()))
    for phase, frame in _FRAMES.items():
        # One stream for both phases keeps the patient the same.
        image, labels, pixel_mm = _scan(random_stream(0, "phantom", number), GROUPS[group], phase)
        for suffix, array in (("", image), ("_gt", labels)):
            # Like ACDC's, these headers give the spacing in pixdim only.
            nifti = nib.Nifti1Image(array.T, np.diag([-1.0, -1, 1, 1]))
            nifti.header.set_zooms((pixel_mm, pixel_mm, 10))
            nib.save(nifti, folder / f"{folder.name}_frame{frame:02d}{suffix}.nii.gz")


def _scan(
    rng: np.random.Generator, heart: Heart, phase: str
) -> tuple[np.ndarray, np.ndarray, float]:
    pixel_mm = round(rng.uniform(1.7, 2.1), 3)
    shape = tuple(int(rng.integers(*span)) for span in ((6, 9), (92, 116), (92, 116)))

    def texture(pixels: float) -> np.ndarray:
        smooth = gaussian_filter(rng.standard_normal(shape), (1, pixels, pixels))
        return smooth / smooth.std()

    z, y, x = np.indices(shape)
    y = (y - shape[1] / 2) * pixel_mm + rng.uniform(-15, 15) + 1.5 * texture(9)
    x = (x - shape[2] / 2) * pixel_mm + rng.uniform(-20, 10) + 1.5 * texture(9)

    def disc(
        distance_mm: float | np.ndarray, angle: float, radius_mm: float | np.ndarray
    ) -> np.ndarray:
        offsets = y - distance_mm * np.sin(angle), x - distance_mm * np.cos(angle)
        return np.hypot(*offsets) < radius_mm

    taper = rng.uniform(0.85, 1.15) * np.sqrt(1 - (0.92 * z / (shape[0] - 1)) ** 2)
    squeeze = heart.contraction if phase == "ES" else 1.0
    cavity = heart.cavity_mm * taper * squeeze
    outer = cavity + heart.wall_mm * rng.uniform(0.85, 1.15) / squeeze**0.7
    side = np.pi + rng.uniform(-0.7, 0.7)
    rv_radius = 30 * heart.rv_scale * taper * (0.5 + squeeze / 2)
    labels = np.zeros(shape, np.uint8)
    labels[disc(0.8 * outer, side, rv_radius)] = 1
    labels[disc(0, 0, outer)] = 2
    labels[disc(0, 0, cavity)] = 3

    image = 0.42 + 0.12 * texture(3)
    for _ in range(5):  # vessels and gut: bright pools in dark walls, like a ventricle
        place, radius = (rng.uniform(60, 95), rng.uniform(0, 2 * np.pi)), rng.uniform(6, 20)
        image[disc(*place, radius + rng.uniform(2, 6))] = 0.25
        image[disc(*place, radius)] = rng.uniform(0.7, 1)
    blood, muscle = rng.uniform(0.75, 1), rng.uniform(0.2, 0.32)
    image = np.choose(labels, [image, 0.85 * blood, muscle, blood])
    for angle in rng.uniform(0, 2 * np.pi, 2):  # papillary muscles count as cavity
        image[disc(0.7 * cavity, angle, 0.2 * cavity)] = muscle
    image = gaussian_filter(image, (0, 0.8, 0.8)) * np.exp(0.2 * texture(25))
    noise = rng.uniform(0.05, 0.12) * rng.standard_normal((2, *shape))
    magnitude = np.hypot(image + noise[0], noise[1])
    return (magnitude * rng.uniform(150, 900)).astype(np.int16), labels, pixel_mm
