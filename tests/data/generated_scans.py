"""Tiny synthetic scans and datasets for the data tests."""

import json

import nibabel as nib
import numpy as np
import pytest

from segexp.data.dataset import open_dataset
from segexp.errors import UserError
from segexp.specs.data import DataSpec

AFFINE = np.array([[-1.5, 0, 0, 30], [0, -1.5, 0, 12], [0, 0, 6, -40], [0, 0, 0, 1]])


def scan(seed=0, ids=(1, 2), shape=(20, 24, 4)):
    """An image with a bright block for each id, and its labels. No mirror maps it onto itself."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(shape, np.min_scalar_type(max(ids)))
    image = rng.normal(100, 5, shape).astype(np.float32)
    rows, columns = shape[0] // 4, shape[1] // 3
    for index, label in enumerate(ids):
        top = 1 + index * (rows + 1)
        block = np.s_[top : top + rows, 2 : 2 + columns + index, 1:]
        labels[block], image[block] = label, image[block] + 100 * (index + 1)
    return image, labels


def save(path, array, affine=AFFINE, axes=None):
    """Write NIfTI; with `axes`, the same anatomy stored towards other directions."""
    nifti = nib.Nifti1Image(array, affine, dtype=array.dtype)
    if axes:
        orient = nib.orientations
        turn = orient.ornt_transform(nib.io_orientation(affine), orient.axcodes2ornt(axes))
        nifti = nifti.as_reoriented(turn)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nifti, path)
    return path


def write_plain(root, names=tuple("abcdef"), affine=AFFINE, axes=None, **options):
    for seed, name in enumerate(names):
        image, labels = scan(seed, **options)
        save(root / "images" / f"{name}.nii.gz", image, affine, axes)
        save(root / "labels" / f"{name}.nii.gz", labels, affine, axes)
    return root


def describe(root, **fields):
    (root / "dataset.json").write_text(json.dumps(fields))


def opened(root, name="folder", **options):
    return open_dataset(DataSpec(name=name, root=str(root), **options))


def refusal(root, name="folder", **options):
    with pytest.raises(UserError) as caught:
        opened(root, name, **options)
    return str(caught.value)


def contents(dataset):
    """What a run's key takes from a dataset."""
    return [case.name for case in dataset.cases("all")], dataset.content_digest("all"), dataset.plan
