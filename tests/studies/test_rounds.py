"""`tune=lr`, `budgets=`, `seed=auto`, and studies over several datasets."""

import json
import os
import shutil
from pathlib import Path

import pytest

from segexp import train
from segexp.errors import UserError
from segexp.files import bundled
from segexp.reporting.study import load_study
from segexp.statistics import tuning
from segexp.studies.grid import expand
from segexp.studies.rates import is_tuned

STUDY = Path("outputs/study")
SKIPS = ("skip=none,repeat", "study=study")


def climb(dice):
    """The ladder that the rule asks for, where `dice` gives a factor's runs."""
    ladder = {}
    while factors := tuning.factors_to_try(ladder):
        ladder |= {factor: dice(factor) for factor in factors}
    return ladder


@pytest.mark.parametrize(
    ("dice", "rungs", "chosen"),
    [
        ({1: [0.9, 0.9]}, 3, 1),
        ({1: [0.9, 0.9], 4: [0.903, 0.903]}, 4, 1),  # better, by too little
        ({1: [0.85, 0.89], 4: [0.91, 0.87]}, 4, 1),  # better with one seed
        ({1: [0.3, 0.7], 4: [0.8, 0.9]}, 4, 4),
        ({4: [0.8, 0.8], 16: [0.9, 0.9]}, 5, 16),
        ({4: [0.6, 0.6], 16: [0.7, 0.7], 64: [0.8, 0.8]}, 5, 64),
        ({1: [0.9, None], 4: [None, None], 1 / 4: [0.8, 0.8]}, 4, 1 / 4),
        ({1: [0.8, 0.82], 4: [None, 0.8], 1 / 4: [0.8, 0.81]}, 3, 1 / 4),  # beside a failing rate
        ({1: [0.9, 0.9], 4: [None, None]}, 3, 1),  # beside one too, and clearly the best
        (dict.fromkeys((1 / 64, 1 / 16, 1 / 4, 1, 4), (None, None)), 5, 1),
    ],
)
def test_the_ladder_widens_at_its_edge_and_the_shared_rate_stays_unless_beaten(dice, rungs, chosen):
    ladder = climb(lambda factor: dice.get(factor, [0.5, 0.5]))
    assert (len(ladder), tuning.best_factor(ladder)) == (rungs, chosen)
    assert tuning.is_at_limit(ladder) == (chosen == 64)


@pytest.mark.parametrize("path", sorted(bundled("sweeps").glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_sweeps_have_a_quarter_budget_and_tuning_adds_at_most_a_third(path):
    Path("run/encoders").mkdir(parents=True)
    Path("run/encoders/epoch001.safetensors").touch()
    grid = expand([path.stem], ["init.weights=run"] * (path.stem == "pretraining_length"))
    assert grid.sweep.budgets == [0.25, 1]
    assert is_tuned(grid) == (path.stem not in ("lr", "charmchi"))
    longest = len(climb(lambda factor: [factor / 100] * 2))
    cost = longest * len(tuning.TUNING_SEEDS) * tuning.TUNING_SHARE
    assert not is_tuned(grid) or cost <= len(grid.seeds) * len(grid.folds) * 1.25 / 3


@pytest.mark.parametrize(
    ("files", "typed", "tuned"),
    [
        ([], ["skip=none,repeat"], False),
        ([], ["skip=none,repeat", "tune=lr"], True),
        (["skip"], ["tune=none"], False),
        (["skip"], ["optim.lr=0.1"], False),
        (["skip"], ["optim.lr=0.1", "tune=lr"], True),
        (["skip"], ["optim=sgd", "experiment=acdc_best"], True),
        (["skip"], ["experiment=hidy2023"], False),
        (["skip", "lr"], [], False),
    ],
)
def test_when_a_study_is_tuned(files, typed, tuned):
    assert is_tuned(expand(files, typed)) == tuned


def test_each_variant_is_tuned_apart_from_the_verdict_and_only_once(run_study):
    command = (*SKIPS, "tune=lr", "optim.lr=5e-3", "trainer.max_steps=40", "data.fold=1")
    worked = run_study(*command)
    trials, runs = worked[:-2], worked[-2:]
    held_out = runs[0].dataset.split.patients
    for trial in trials:
        patients = trial.dataset.split.patients
        assert sorted(patients["train"] + patients["val"]) == held_out["train"]
        assert (trial.steps, trial.spec.seed in tuning.TUNING_SEEDS) == (16, True)
    study = load_study(STUDY)
    assert ([run.folder for run in study.runs], study.absent) == ([job.folder for job in runs], [])
    for job in runs:
        rate = study.record.tuning[job.variant]
        assert job.spec.optim.lr == rate.lr > rate.shared_lr == 5e-3
        assert rate.dice[rate.lr] == max(rate.dice.values())

    shutil.rmtree(trials[-1].folder.path)  # as if it had been stopped there
    trials[0].folder.checkpoint.unlink()
    assert [job.folder for job in run_study(*command)] == [trials[-1].folder]
    assert [job.spec.data.fold for job in run_study(*command[:-1], "data.fold=0")] == [0, 0]
    assert len(load_study(STUDY).runs) == 4


def test_budgets_scale_the_steps_however_they_were_given(run_study):
    for length in ("trainer.max_epochs=2", "trainer.max_pflop=5e-7"):
        worked = run_study(*SKIPS, "budgets=[0.25,1]", "trainer.max_steps=null", length)
        steps = {job.variant: job.steps for job in worked}
        study = load_study(STUDY)
        assert list(study.variants) == ["skip=none", "skip=repeat"]
        assert len(study.runs) == 4
        for summary in (run.summary for run in study.runs):
            assert summary.steps == -(-summary.budget * steps[summary.variant] // 1) > 1


def test_auto_adds_the_seeds_that_are_wanted_and_resumes(run_study, monkeypatch):
    seen = []

    def wanted(study, max_seeds):
        seen.append(sum(run.summary.budget == 1 for run in study.runs))
        return {"skip=none": 3, "skip=repeat": min(seen[-1] - 2, max_seeds)}

    monkeypatch.setattr("segexp.reporting.verdicts.seeds.seeds_wanted", wanted)
    Path("own.yaml").write_text("seeds: auto\nmax_seeds: 5\ntune: none\nbudgets: [0.5, 1]")
    worked = run_study(*SKIPS, "sweeps=own")
    assert [(job.variant, job.spec.seed) for job in worked[12:]] == [
        *(("skip=repeat", 3), ("skip=repeat", 4))
    ]
    shutil.rmtree(worked[12].folder.path)
    assert [job.folder for job in run_study(*SKIPS, "sweeps=own")] == [worked[12].folder]
    assert seen == [6, 7, 8] * 2
    assert load_study(STUDY).record.max_seeds == 5


def test_auto_follows_the_reports_rule_up_to_its_cap(run_study):
    worked = run_study(*SKIPS, "seed=auto", "max_seeds=4", "optim.lr=0.02")
    assert sorted(job.spec.seed for job in worked) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_each_dataset_gets_a_study_and_all_get_one_report(run_study, write_blobs, capsys):
    roots = "{a: {data.root: blobs}, b: {data.root: other/blobs}}"
    Path("own.yaml").write_text(f"axes: {{site: {roots}, skip: [none, repeat]}}\ntune: none")
    write_blobs("other/blobs", seed=1)
    command = ("sweeps=own", "seed=0,1", "data.root=")
    worked = run_study(*command, page=True)
    studies = sorted({job.folder.study for job in worked})
    assert [path.name.partition("-")[0] for path in studies] == ["a", "b"]
    assert [list(load_study(path).variants) for path in studies] == [
        ["skip=none", "skip=repeat"]
    ] * 2
    assert "Report: " in capsys.readouterr().out
    assert run_study(*command, "site=b") == []
    typed = run_study(*SKIPS[:1], f"data.root=blobs,{write_blobs('others', seed=2)}", "study=both")
    assert {job.study for job in typed} == {"both-blobs", "both-others"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "data.folds=4,5"], "different patients"),
        (["-m", "skip=none,repeat", "data.split=overfit"], "training cases"),
        (["-m", "skip=none,repeat", "data.fold=all"], "No patients are held out"),
        (["-m", "sweeps=skip,lr", "tune=lr"], "optim.lr_factor is an axis"),
        (["-m", "skip=none,repeat", "max_seeds=4"], "without seed=auto"),
        (["-m", "skip=none,repeat", "budgets=[0,1]"], "budgets"),
        (["-m", "skip=none,repeat", "tune=momentum"], "'lr' or 'none'"),
        (["tune=lr"], "Add -m"),
        (["seed=auto"], "Add -m"),
    ],
)
def test_what_cannot_be_reported_is_refused_before_training(
    planned, blobs, capsys, arguments, message
):
    assert train.main([*blobs, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_the_rate_factor_can_be_narrowed(planned, blobs):
    jobs = planned(*blobs, "sweeps=lr", "optim.lr_factor=1,2", "seed=0", "data.fold=0", "budgets=1")
    assert {job.variant: job.spec.optim.lr for job in jobs} == {
        "optim.lr_factor=1": 1e-3,
        "optim.lr_factor=2": 2e-3,
    }
    with pytest.raises(UserError, match="greater than 0"):
        expand(["lr"], ["optim.lr_factor=0"])


def test_users_classes_and_their_options_pass_through_the_grid(planned, blobs):
    foreign = "monai.networks.nets:AttentionUnet"
    own = [one for one in blobs if not one.startswith(("model.", "stem", "init"))]
    options = "model.options={channels:[4,8],strides:[2]}"
    plain, other = planned(*own, f"model.architecture=unet,{foreign}", options, "study=study")
    assert (plain.spec.model.options, other.variant) == ({}, f"model.architecture={foreign}")

    sets = f"{{ours: {{}}, theirs: {{model: '{foreign}', model.options: {{channels: [4, 8], "
    Path("own.yaml").write_text(f"axes: {{net: {sets}strides: [2]}}}}}}}}\ntune: none")
    _, named = planned(*own, "sweeps=own")
    assert (named.variant, named.spec.model.options) == ("net=theirs", other.spec.model.options)


def test_each_variant_reads_its_own_choices_from_hydra(planned, blobs, write_module):
    Path("conf/loss").mkdir(parents=True)
    Path("conf/loss/own.yaml").write_text(
        "name: own_loss:Loss\noptions: {skip: '${hydra:runtime.choices.skip}'}"
    )
    write_module(
        "own_loss.py",
        "import torch\nclass Loss(torch.nn.CrossEntropyLoss):\n"
        "    def __init__(self, skip): super().__init__()",
    )
    jobs = planned("--config-dir", "conf", *blobs, *SKIPS, "loss=own", "seed=0,1")
    assert [job.spec.loss.options["skip"] for job in jobs] == ["none", "repeat"] * 2


@pytest.mark.skipif(os.environ.get("SEGEXP_TEST_SLURM") != "1", reason="SEGEXP_TEST_SLURM is not 1")
def test_rounds_on_slurm_end_as_they_do_here(run_study, blobs, no_report):
    command = (*SKIPS, "tune=lr", "optim.lr=0.05", "seed=auto", "max_seeds=4")
    run_study(*command)
    for folder in (*STUDY.glob("*/*-seed[23]-*"), *STUDY.glob("tuning/*none*factor=4/*")):
        shutil.move(folder, f"{folder.parent.name}-{folder.name}")
    here = (STUDY / "study.json").read_text()
    assert train.main(["-m", "hydra/launcher=slurm", *blobs, *command]) in (0, 3)
    study = load_study(STUDY)
    assert (len(study.runs), study.absent) == (8, [])
    assert all(run.folder in here for run in study.record.runs)


def test_a_typed_margin_beats_the_files_and_stays_with_the_study(run_study):
    def margin(*arguments):
        run_study("skip=none,repeat", "study=study", *arguments)
        return json.loads(Path("outputs/study/study.json").read_text())["margin"]

    assert margin("margin=0.03") == 0.03
    assert margin() == 0.03
    Path("sweep.yaml").write_text("margin: 0.05\ntune: none\n")
    assert margin("sweeps=sweep") == 0.05
    assert margin("sweeps=sweep", "margin=0.02") == 0.02


def test_the_methods_say_what_the_network_was_shown(run_study):
    shown = "data.spacing_mm=2", "data.patch_size=8", "data.context=1", "data.context_mm=5"
    run_study("skip=none,repeat", "study=study", *shown, page=True)
    assert (
        "The input was patches of 8 x 8 from axial slices at 2 mm, each with its 2 neighbours "
        "about 5 mm apart (intensity: zscore)."
    ) in Path("outputs/study/report/paper/methods.txt").read_text()
