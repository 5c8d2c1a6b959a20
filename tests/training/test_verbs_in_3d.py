"""All that takes a trained network, given a 3D one."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file

import segexp
from segexp import UserError, analyze, export, pretrain
from segexp.cli.compose import configure
from segexp.records.folders import RunFolder
from segexp.records.tables import read_table
from segexp.runs.job import prepare


@pytest.fixture(scope="module")
def choices(tiny):
    common = (one for one in tiny if not one.startswith("trainer.validation"))
    return (*common, "model=unet3d", "data.patch_size=[8,32,32]", "data.batch_size=2")


@pytest.fixture(scope="module")
def run(choices, tmp_path_factory):
    recorded = ("trainer.max_steps=120", "trainer.validations=0", "trainer.record_gradients=true")
    output = f"output_dir={tmp_path_factory.mktemp('3d')}"
    return segexp.fit(*choices, *recorded, "trainer.precision=fp32", output)


@pytest.fixture
def scan(small_acdc):
    return small_acdc / "testing/patient006/patient006_frame01.nii.gz"


@pytest.mark.parametrize("name", ["model.ckpt", "model.onnx"])
def test_an_exported_file_gives_the_same_labels(run, scan, name):
    if name.endswith("onnx"):
        pytest.importorskip("onnxscript")
    assert export.main([f"run={run.path}", f"output={name}"]) == 0
    expected = segexp.load_run(run.path).predict(scan)
    assert expected.any()
    assert np.mean(segexp.load_run(name).predict(scan) == expected) > 0.9999


def test_analyze_measures_every_level(run):
    assert analyze.main([f"run={run.path}", "output=analysis", "batches=1", "cases=1"]) == 0
    assert set(read_table(run.gradients)["level"]) == {1, 2, 3}
    assert read_table(Path("analysis/tables/levels.csv"))["level"].tolist() == [1, 2, 3]
    filters = read_table(Path("analysis/tables/filters.csv"))
    assert {9, 27} <= set((1 / filters["chance"]).round())
    assert filters["dice_lost"].max() > 0.05


def test_finetuning_takes_the_dimension_and_geometry_too(run, small_acdc):
    onward = ("data=acdc", f"data.root={small_acdc}", "init=finetune", f"init.weights={run.path}")
    trained = segexp.load_run(run.path)
    job = prepare(configure(*onward))
    assert job.dataset.plan == trained.plan
    images = torch.randn(1, 1, 8, 32, 32)
    torch.testing.assert_close(job.build_network().eval()(images), trained.network.cpu()(images))
    assert prepare(configure(*onward, "data.patch_size=48")).dataset.plan.patch == (8, 48, 48)
    with pytest.raises(UserError, match="would pool along other axes"):
        prepare(configure(*onward, "data.patch_size=8"))


def test_neighbouring_slices_are_refused_wherever_they_are_typed(choices, small_acdc, capsys):
    refusal = "'data.context' has no effect on a 3D patch"
    with pytest.raises(UserError, match=refusal):
        configure(*choices, "data.context=1")
    with pytest.raises(UserError, match=refusal):
        segexp.ACDCDataModule(small_acdc, spatial_dims=3, context=1)
    assert pretrain.main(["task=masked", *choices, "data.context=1"]) == 2
    assert refusal in capsys.readouterr().err


def test_masked_pretraining_restores_cubes_and_starts_a_run(choices):
    assert pretrain.main(["task=masked", *choices, "trainer.max_epochs=20", "keep_epochs=[0]"]) == 0
    (folder,) = map(RunFolder, Path("outputs").glob("pretrain/*/seed*"))
    errors = read_table(folder.history)["val_error"].dropna()
    assert errors.iloc[-1] < 0.8 * errors.iloc[0]
    assert errors.max() < 1.1 * errors.iloc[0]  # stale batch statistics would give many times that
    assert (folder.figures / "restored.png").exists()
    start = ("init=pretrained", f"init.weights={folder.path}")
    encoder = prepare(configure(*choices, *start)).build_network().encoder
    torch.testing.assert_close(encoder.state_dict(), load_file(folder.kept_encoders()[-1]))


def test_photographs_cannot_pretrain_in_3d(capsys):
    assert pretrain.main(["model=unet3d"]) != 0
    assert "Photographs are 2D" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_a_stock_trainers_checkpoint_predicts(small_acdc, scan):
    data = segexp.ACDCDataModule(small_acdc, spatial_dims=3, patch_size=(8, 32, 32), spacing_mm=3)
    geometry = {"anisotropy": data.plan.anisotropy, "patch_size": data.plan.patch_size}
    network = segexp.UNet(data.in_channels, 4, depth=3, channels=4, spatial_dims=3, **geometry)
    trainer = pl.Trainer(max_steps=2, logger=False, accelerator="cpu", limit_val_batches=0)
    trainer.fit(segexp.SegmentationModule(network), data)
    trainer.save_checkpoint("own.ckpt")
    images, segmenter = torch.randn(1, 1, 8, 32, 32), segexp.load_run("own.ckpt", accelerator="cpu")
    for loaded in (segexp.SegmentationModule.load_from_checkpoint("own.ckpt"), segmenter.network):
        torch.testing.assert_close(loaded.eval()(images), network.eval()(images))
    assert segmenter.predict(scan).ndim == 3
