"""A run's folder, its key, and that it repeats."""

import json
import shutil

import pytest
import torch
import yaml

import segexp
from segexp.cli.compose import configure
from segexp.records.formats import FORMAT_VERSION
from segexp.records.tables import read_table
from segexp.runs import run as running
from segexp.runs.job import prepare
from segexp.runs.trial import first_batches
from segexp.specs.train import TrainSpec

CASE_COLUMNS = """case patient split class dice iou hd_mm hd95_mm assd_mm nsd
    volume_pred_ml volume_true_ml empty"""


def weights(run):
    return torch.load(run.checkpoint, weights_only=True)["state_dict"]


def key(*overrides):
    return prepare(configure(*overrides)).folder.path.name.rpartition("-")[2]


def test_the_folder_holds_the_whole_record(trained_run):
    summary = json.loads(trained_run.summary.read_text())
    assert (summary["format_version"], summary["status"]) == (FORMAT_VERSION, "finished")
    assert trained_run.path.name == f"fold0-seed0-{summary['key']}"
    assert min(summary[name] for name in ("train_seconds", "train_flops", "slices_per_second")) > 0

    cases = read_table(trained_run.cases)
    assert list(cases)[:13] == CASE_COLUMNS.split()
    for split in ("val", "test"):
        by_class = cases[cases["split"] == split].groupby("class")["dice"].mean()
        assert summary["scores"][split]["mean_dice"] == pytest.approx(by_class.mean())
        assert by_class.mean() > 0.5

    history = read_table(trained_run.history)
    assert history["step"].iloc[-1] == 150
    assert history["loss"].iloc[-1] < history["loss"].iloc[0] / 2
    drawn = {path.stem for path in trained_run.figures.iterdir()}
    assert drawn >= {"curves", "confusion", "best", "median", "worst"}


def test_the_saved_config_leads_to_the_same_folder(trained_run):
    spec = TrainSpec.parse(yaml.safe_load(trained_run.config.read_text()))
    assert prepare(spec).folder == trained_run


def test_seed_zero_repeats_exactly_and_another_seed_does_not(tiny):
    short = (*tiny, "trainer.max_steps=12", "model.dropout=0.2", "augment=strong")
    first = segexp.fit(*short, "seed=0", "output_dir=first")
    torch.manual_seed(99)
    again = segexp.fit(*short, "seed=0", "output_dir=again")
    other = segexp.fit(*short, "seed=1")
    torch.testing.assert_close(weights(first), weights(again), rtol=0, atol=0)
    assert first.cases.read_text() == again.cases.read_text()
    assert not torch.equal(*(weights(run)["network.head.conv.weight"] for run in (first, other)))
    assert first.read_summary().data.patients == other.read_summary().data.patients


def test_variants_of_one_seed_see_the_same_batches(tiny):
    def batch(*overrides):
        return next(first_batches(prepare(configure(*tiny, *overrides))))

    torch.testing.assert_close(batch(), batch("skip=repeat", "init=glorot"), rtol=0, atol=0)
    assert not torch.equal(batch()["image"], batch("seed=1")["image"])


def test_the_key_follows_what_decides_the_weights(tiny, small_acdc, tmp_path):
    moved = shutil.copytree(small_acdc, tmp_path / "moved")
    idle = ("test=true", "logger=wandb", "scoring.largest_component=false", f"data.root={moved}")
    assert {key(*tiny, override) for override in idle} == {key(*tiny)}
    deciding = ("seed=1", "optim.lr=0.01", "skip=repeat", "data.fold=1", "augment=none")
    assert len({key(*tiny), *(key(*tiny, override) for override in deciding)}) == 6

    patient = moved / "training/patient001"
    (patient / "patient001_frame09_gt.nii.gz").replace(patient / "other")
    shutil.copy(patient / "patient001_frame01_gt.nii.gz", patient / "patient001_frame09_gt.nii.gz")
    assert key(*tiny, f"data.root={moved}") != key(*tiny)


def test_scoring_the_test_split_later_retrains_nothing(tiny, monkeypatch):
    run = segexp.fit(*tiny, "trainer.max_steps=5")
    before = run.checkpoint.read_bytes()
    assert set(run.read_summary().scores) == {"val"}
    monkeypatch.setattr(running, "fit", pytest.fail)
    assert segexp.fit(*tiny, "trainer.max_steps=5", "test=true") == run
    assert set(run.read_summary().scores) == {"val", "test"}
    assert run.checkpoint.read_bytes() == before


def test_an_epoch_is_one_pass_and_max_steps_wins(tiny):
    job = prepare(configure(*tiny, "trainer.max_epochs=3", "data.batch_size=1"))
    assert job.steps == 3 * job.dataset.slice_count("train")
    assert prepare(configure(*tiny, "trainer.max_epochs=3", "trainer.max_steps=7")).steps == 7


def test_a_step_that_cannot_fit_in_memory_is_refused_before_it_is_tried(tiny):
    huge = ("model=hidy_unet", "model.channels=256", "model.width=8", "model.depth=2")
    with pytest.raises(segexp.UserError, match=r"needs at least \d+ GB.*data\.batch_size"):
        segexp.fit(*tiny, *huge, "data.patch_size=1024", "data.batch_size=32")
