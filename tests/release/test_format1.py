"""What was stored in format version 1 must open in every release. Never regenerate `format1/`."""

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
from segexp.records.tables import read_table
from segexp.runs.job import prepare

STORED = Path(__file__).parent / "format1"
(RUN,) = run_folders(STORED / "study")


def test_the_run_still_predicts_what_it_scored():
    (labels,) = STORED.glob("*_gt.nii.gz")
    case, truth = labels.name.removesuffix("_gt.nii.gz"), nib.load(labels)
    pred = segexp.load_run(RUN.path).predict(STORED / f"{case}.nii.gz")
    dice = segexp.score(pred, truth.get_fdata(), truth.header.get_zooms())["dice"]
    recorded = read_table(RUN.cases).query("case == @case")["dice"]
    assert recorded.min() > 0.6
    assert dice.tolist() == pytest.approx(recorded.tolist(), abs=0.01)  # bf16 rounds differently


def test_the_study_still_reports(tmp_path, capsys):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    assert report.main([f"study={study}"]) == 0
    assert (
        f"scores {RUN.read_summary().scores['val'].mean_dice:.3f} Dice" in capsys.readouterr().out
    )


def test_the_encoder_still_starts_a_run(small_acdc):
    file = STORED / "encoder.safetensors"
    network = ("model.depth=3", "model.channels=8", "stem=patch", "init=pretrained")
    spec = configure("data=acdc", f"data.root={small_acdc}", *network, f"init.weights={file}")
    loaded, name = (
        prepare(spec).build_network().encoder.state_dict(),
        "levels.2.blocks.0.branch.0.weight",
    )
    assert torch.equal(loaded[name], load_file(file)[name])
