from itertools import combinations
from pathlib import Path

import pytest
import torch

from segexp import train
from segexp.records.folders import run_folders
from segexp.typed_files import read_yaml

STUDY = Path("outputs/study")


def test_three_variants_give_three_networks_three_wandb_runs_and_a_report(quick, weights, capsys):
    arguments = ["-m", *quick, "downsampling=maxpool,conv,conv_channel", "trainer.max_steps=3"]
    train.main([*arguments, "logger=wandb"])
    folders = run_folders(STUDY)
    assert len({folder.read_summary().parameters.trainable for folder in folders}) == 3
    assert not any(torch.equal(weights(a), weights(b)) for a, b in combinations(folders, 2))
    logged = [file.name for run in folders for file in run.path.glob("wandb/offline-*/*.wandb")]
    assert len(logged) == len(set(logged)) == 3
    assert all("Step 3/3" in folder.log.read_text() for folder in folders)
    assert len([*STUDY.glob("report/wandb/offline-*")]) == 1
    assert "Against downsampling=maxpool" in capsys.readouterr().out
    assert (STUDY / "report" / "report.html").exists()


def test_a_failed_run_costs_only_itself_and_the_next_command_does_only_that(
    quick, probe, diary, no_report, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")
    monkeypatch.setattr("segexp.studies.launch.slots.usable_gpus", lambda _: 2)
    arguments = ["-m", *quick, *probe, "trainer.accelerator=auto", "trainer.max_steps=2"]
    arguments += ["downsampling.options.gain=1,2,3,4", "hydra.launcher.runs_per_process=2"]
    arguments += ["+downsampling.options.fates={g1:raise,g2:kill}"]
    assert train.main(arguments) == 1
    shown = capsys.readouterr().out
    assert "gain=1 fold 0 seed 0: failed. MemoryError: made to fail" in shown
    assert "gain=2 fold 0 seed 0: failed. Killed" in shown
    folders = run_folders(STUDY)
    assert [folder.summary.exists() for folder in folders] == [False, False, True, True]
    assert "Traceback" in folders[0].log.read_text()
    first = {entry["gain"]: entry for entry in diary()}
    assert {first[1]["gpus"], first[2]["gpus"]} == {"GPU-a", "GPU-b"}
    assert not {first[1]["pid"], first[2]["pid"]} & {first[3]["pid"], first[4]["pid"]}

    seen = len(diary())
    assert train.main(arguments) == 1
    assert {entry["gain"] for entry in diary()[seen:]} == {1, 2}


def test_a_search_runs_its_trials_and_names_the_best(quick, capsys):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=2", "trainer.max_steps=30"]
    assert train.main(["-m", *quick, *search, "optim.momentum=interval(0,0.99)"]) == 0
    trials = {
        folder.read_summary().scores["val"].mean_dice: read_yaml(folder.config)["optim"]["momentum"]
        for folder in run_folders(STUDY)
    }
    best = read_yaml(STUDY / "optimization_results.yaml")
    assert len(trials) == 2
    assert (best["best_value"], best["best_params"]["optim.momentum"]) == max(trials.items())
    assert "Best parameters" in capsys.readouterr().out
