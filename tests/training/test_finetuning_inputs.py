"""`init=finetune` on scans, or with options, that do not suit the trained network."""

import numpy as np
import pytest
from data.awkward_scans import body, train_on, write_cases

import segexp
from segexp import UserError
from segexp.cli.compose import compose_values, configure
from segexp.runs.job import prepare
from segexp.specs.naming import with_names
from segexp.specs.train import TrainSpec

IN_3D = ("data.spatial_dims=3", "data.patch_size=[4,16,16]", "data.batch_size=2")


def write_arrays(root, slices=slice(None)):
    for seed in range(10, 15):
        for key, array in zip(("image", "label"), body(seed), strict=True):
            (root / f"{key}s").mkdir(parents=True, exist_ok=True)
            np.savez(root / f"{key}s/c{seed}.npz", **{key: array.T[slices]})
    return root


def onward(run, root):
    return "data=folder", f"data.root={root}", "init=finetune", f"init.weights={run.path}"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("scans") / "data", map(body, range(5)))


@pytest.fixture(scope="module")
def coronal(scans):
    return train_on(scans, "data.slice_axis=coronal", "data.spacing_mm=3", steps=1)


def test_a_chosen_slice_axis_is_kept_unless_another_is_given(coronal, scans):
    for typed, expected in (((), "coronal"), (["data.slice_axis=axial"], "axial")):
        job = prepare(configure(*onward(coronal, scans), *typed))
        assert job.dataset.plan.slice_axis == job.spec.data.slice_axis == expected


def test_files_without_a_spacing_are_refused_before_training(coronal, tmp_path):
    with pytest.raises(UserError, match="these files hold no spacing"):
        prepare(configure(*onward(coronal, write_arrays(tmp_path))))


def test_a_study_in_3d_does_not_silently_train_a_2d_network(coronal, scans):
    values = compose_values("config", [*onward(coronal, scans), "model=unet3d"])
    with pytest.raises(UserError, match="is a 2D network"):
        prepare(TrainSpec.parse(with_names(values, ())))


def test_a_3d_network_is_refused_for_single_slices(tmp_path):
    run = train_on(write_arrays(tmp_path / "stacks"), *IN_3D, steps=1)
    with pytest.raises(UserError, match="one slice each"):
        prepare(configure(*onward(run, write_arrays(tmp_path / "pictures", 0))))


def test_a_network_with_fixed_strides_takes_any_patch(scans):
    data = ("data=folder", f"data.root={scans}", *IN_3D, "data.patch_size=[8,16,16]")
    short = ("logger=none", "trainer.validations=0", "trainer.max_steps=1")
    run = segexp.fit(*data, *short, "model=segresnet", "model.channels=8")
    job = prepare(configure(*onward(run, scans), "data.patch_size=48"))
    assert job.dataset.plan.patch == (8, 48, 48)
