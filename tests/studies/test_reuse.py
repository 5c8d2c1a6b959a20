"""A run that another study has trained is not trained again."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from segexp.records.checkpoint import read_trained
from segexp.records.folders import run_folders
from segexp.records.tables import read_table
from segexp.runs import run as running


@pytest.fixture
def trained(run_study, monkeypatch):
    """Runs a study, and gives the variant of each run that took a step."""
    fit, variants = running.fit, []

    def watched(task, *arguments):
        variants.append(task.job.variant)
        fit(task, *arguments)

    def study(*arguments):
        variants.clear()
        run_study(*arguments)
        return list(variants)

    monkeypatch.setattr(running, "fit", watched)
    return study


def runs(study, variant):
    folders = run_folders(Path("outputs", study))
    return [folder for folder in folders if folder.path.parent.name == variant]


def test_a_shared_baseline_is_trained_once_and_takes_each_studys_names(trained, weights, capsys):
    trained("skip=none,repeat", "seed=0,1", "study=a")
    second = trained("downsampling=maxpool,conv", "seed=0,1,2", "study=b", "logger=csv")
    assert sorted(second) == [*["downsampling=conv"] * 3, "downsampling=maxpool"]
    assert "only scored here: 2." in capsys.readouterr().out
    source, copy = runs("a", "skip=none")[1], runs("b", "downsampling=maxpool")[1]
    assert torch.equal(weights(source), weights(copy))
    assert source.cases.read_bytes() == copy.cases.read_bytes()
    summary = copy.read_summary()
    assert (summary.study, summary.variant) == ("b", "downsampling=maxpool")
    assert read_trained(copy.path).spec.axes == {"downsampling": "maxpool"}
    logged = pd.read_csv(next(copy.path.rglob("metrics.csv")))["train/loss"].dropna()
    assert logged.tolist() == pytest.approx(read_table(source.history)["loss"].tolist())


def test_a_dry_run_does_not_count_what_it_would_take(trained, capsys):
    trained("skip=none,repeat", "study=a")
    assert trained("downsampling=maxpool,conv", "study=b", "--dry-run") == []
    shown = capsys.readouterr().out
    assert shown.count("reusable") == 1 and "1 to train" in shown


def test_its_tuning_is_shared_too(trained):
    trained("skip=none,repeat", "tune=lr", "study=a")
    second = trained("downsampling=maxpool,conv", "tune=lr", "study=b")
    assert {variant.partition(",")[0] for variant in second} == {"downsampling=conv"}


def test_a_run_that_differs_or_is_damaged_or_unfinished_is_not_taken(trained):
    trained("seed=0,1,2", "study=a")
    assert len(trained("seed=0,1,2", "study=other", "optim.lr=0.5")) == 3
    damaged, unfinished, _ = run_folders(Path("outputs/a"))
    damaged.checkpoint.write_bytes(b"cut short")
    unfinished.summary.unlink()
    assert len(trained("seed=0,1,2", "study=b")) == 2


def test_users_code_and_recorded_gradients_are_trained_for(trained, gain):
    variants = "downsampling=maxpool,own_pool:Pool"
    trained(variants, "study=a")
    assert trained(variants, "study=b") == ["downsampling=own_pool:Pool"]
    assert len(trained(variants, "study=c", "trainer.record_gradients=true")) == 2
