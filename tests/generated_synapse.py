"""Small synthetic abdomens, written in either of Synapse's layouts. They are not real scans."""

import h5py
import nibabel as nib
import numpy as np

TRAIN = (5, 6, 7, 9, 10, 21, 23, 24, 26, 27, 28, 30, 31, 33, 34, 37, 39, 40)
TEST = (1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38)
# The raw ids that become 1, 2, ... in each published conversion.
ORDERS = {
    "transunet": (8, 4, 3, 2, 6, 11, 1, 7),
    "emcad": (1, 2, 3, 4, 11, 6, 7, 8),
    "samed": (1, 2, 3, 4, 6, 7, 8, 11),
}
# By raw id; 0 is the rest of the body. The two kidneys look alike, as they do in a scan.
HOUNSFIELD = (-60, 140, 190, 190, 10, 30, 100, -20, 250, 160, 170, 70, 50, 50)

_FIELD_MM = (240, 384, 384)
# Raw id: the centre and the radii of an ellipsoid, in mm towards (up, back, left).
_ORGANS = {
    6: ((45, -10, -75), (65, 85, 72)),
    7: ((50, -50, 70), (50, 45, 45)),
    1: ((45, 55, 105), (45, 40, 30)),
    2: ((-65, 55, -70), (48, 28, 28)),
    3: ((-60, 55, 70), (48, 28, 28)),
    4: ((-40, -65, -65), (18, 16, 16)),
    11: ((-25, -20, 40), (20, 20, 50)),
    8: ((0, 35, 18), (110, 14, 14)),
    9: ((-60, 25, -20), (50, 13, 13)),
    5: ((100, 5, 15), (20, 10, 10)),
    10: ((-45, -25, -25), (16, 10, 16)),
    12: ((-5, 70, -30), (16, 10, 10)),
    13: ((0, 65, 45), (16, 10, 10)),
}


def abdomen(number, shape=(16, 48, 48)):
    """HU and raw ids with axes towards (up, back, left), and the spacing in mm."""
    rng = np.random.default_rng(number)
    spacing_mm = np.divide(_FIELD_MM, shape)
    axes = [(np.arange(n) - (n - 1) / 2) * mm for n, mm in zip(shape, spacing_mm, strict=True)]
    places = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    labels = np.zeros(shape, np.uint8)
    for raw_id, (centre, radii) in _ORGANS.items():
        scaled = (places - centre - rng.uniform(-5, 5, 3)) / radii / rng.uniform(0.93, 1.07)
        if not (raw_id == 4 and number in (23, 35)):  # as in Synapse, these have no gallbladder
            labels[np.square(scaled).sum(-1) < 1] = raw_id
    image = np.take(HOUNSFIELD, labels) + rng.normal(0, 12, shape)
    image[np.hypot(places[..., 1] / 135, places[..., 2] / 180) > 1] = -1000
    return image.astype(np.int16), labels, spacing_mm


def write_raw(root, numbers=TRAIN + TEST, shape=(16, 48, 48)):
    """`RawData/Training/img` and `label`, stored towards (left, front, up)."""
    for number in numbers:
        image, labels, spacing_mm = abdomen(number, shape)
        affine = np.diag([*spacing_mm[::-1] * (-1, 1, 1), 1])
        for kind, array in (("img", image), ("label", labels)):
            path = root / "RawData" / "Training" / kind / f"{kind}{number:04d}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array[:, ::-1].T, affine), path)
    return root


def write_preprocessed(root, train=TRAIN, test=TEST, order="transunet", shape=(16, 48, 48)):
    """`train_npz` and `test_vol_h5`: the raw files' arrays, windowed and with slices first."""
    for folder in ("train_npz", "test_vol_h5"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in (*train, *test):
        image, labels, _ = abdomen(number, shape)
        arrays = {"image": (image.clip(-125, 275) + 125) / 400, "label": remapped(labels, order)}
        arrays = {k: a[:, ::-1].transpose(0, 2, 1).astype(np.float32) for k, a in arrays.items()}
        if number in test:
            with h5py.File(root / "test_vol_h5" / f"case{number:04d}.npy.h5", "w") as file:
                file.update(arrays)
            continue
        for index in range(len(labels)):
            path = root / "train_npz" / f"case{number:04d}_slice{index:03d}.npz"
            np.savez(path, **{key: array[index] for key, array in arrays.items()})
    return root


def remapped(raw_labels, order):
    table = np.zeros(14, np.uint8)
    table[list(ORDERS[order])] = range(1, 9)
    return table[raw_labels]
