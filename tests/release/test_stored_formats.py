"""What a release stored must open in every later one. Never regenerate these synthetic files."""

import shutil
from pathlib import Path

import nibabel as nib
import pytest
import torch
from safetensors.torch import load_file

import segexp
from segexp import report
from segexp.cli.compose import configure
from segexp.records.folders import run_folders
from segexp.records.formats import FORMAT_VERSION
from segexp.records.tables import read_table
from segexp.runs.job import prepare

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request):
    return HERE / f"format{request.param}"


@pytest.fixture
def run(stored):
    (folder,) = run_folders(stored / "study")
    return folder


def test_the_run_still_predicts_what_it_scored(stored, run):
    (labels,) = stored.glob("*_gt.nii.gz")
    case, truth = labels.name.removesuffix("_gt.nii.gz"), nib.load(labels)
    pred = segexp.load_run(run.path).predict(stored / f"{case}.nii.gz")
    dice = segexp.score(pred, truth.get_fdata(), truth.header.get_zooms())["dice"]
    recorded = read_table(run.cases).query("case == @case")["dice"]
    assert recorded.min() > 0.6
    assert dice.tolist() == pytest.approx(recorded.tolist(), abs=0.01)  # bf16 rounds differently


def test_the_study_still_reports(stored, run, tmp_path, capsys):
    study = shutil.copytree(stored / "study", tmp_path / "study")
    assert report.main([f"study={study}"]) == 0
    assert (
        f"scores {run.read_summary().scores['val'].mean_dice:.3f} Dice" in capsys.readouterr().out
    )


def test_the_encoder_still_starts_a_run(stored):
    file = stored / "encoder.safetensors"
    network = ("model.depth=3", "model.channels=8", "stem=patch", "init=pretrained")
    spec = configure(*network, f"init.weights={file}")
    loaded, name = (
        prepare(spec).build_network().encoder.state_dict(),
        "levels.2.blocks.0.branch.0.weight",
    )
    assert torch.equal(loaded[name], load_file(file)[name])


def test_the_exported_file_still_predicts_as_its_run():
    stored = HERE / "format2"
    (run,), scan = run_folders(stored / "study"), stored / "patient010_frame01.nii.gz"
    exported, own = (segexp.load_run(p).predict(scan) for p in (stored / "model.ckpt", run.path))
    assert own.any() and (exported == own).all()
