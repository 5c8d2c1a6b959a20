from pathlib import Path

import pytest

from segexp import train
from segexp.cli.compose import configure
from segexp.errors import UserError
from segexp.files import write_text
from segexp.records.formats import StudyRecord, read_record
from segexp.runs.job import prepare
from segexp.runs.run import begin as begin_run

ONE_EACH = ("seed=0", "data.fold=0")


def record():
    return read_record(Path("outputs/study/study.json"), StudyRecord)


def begin(jobs):
    for job in jobs:
        begin_run(job.folder, job.spec)


@pytest.mark.parametrize("name", ["downsampling", "skip", "lateral", "stem", "depth"])
def test_every_cell_of_a_shipped_sweep_is_valid_and_distinct(planned, small_acdc, name):
    jobs = planned(
        f"sweeps={name}",
        "tune=none",
        "budgets=1",
        *ONE_EACH,
        "data=acdc",
        f"data.root={small_acdc}",
    )
    assert len({job.folder.path.name for job in jobs}) == len(jobs) > 2


def test_a_cell_is_the_run_that_its_choices_give_alone(planned, quick):
    jobs = planned(*quick, "sweeps=lr", "optim=sgd", "seed=0,5", "data.fold=1,2", "budgets=1")
    assert len({job.folder for job in jobs}) == 20
    alone = prepare(configure(*quick, "optim=sgd", "optim.lr=0.08", "seed=5", "data.fold=2"))
    assert jobs[-1].folder.path.name == alone.folder.path.name


def test_a_file_beats_the_experiment_and_the_command_line_beats_both(planned, quick):
    write_text(Path("own.yaml"), "axes: {loss: [ce, dice]}\nfixed: {optim: adam, augment: none}")
    own = [one for one in quick if not one.startswith("data.spacing")]
    job, _ = planned(*own, "sweeps=own", "experiment=hidy2023", "optim=adamw")
    assert (job.spec.loss.name, job.spec.optim.name) == ("ce", "adamw")
    assert job.spec.augment == configure("augment=none").augment
    assert job.spec.data.resize == (112, 112)


@pytest.mark.parametrize(
    "twins",
    [
        ("skip=repeat,repeat",),
        ("model.max_channels=64,128",),  # neither cap is reached
        ("skip=zero_pad,repeat", "model.channels=[8,8]", "stem=conv", "lateral=add"),
        ("data.fraction=0.99,1.0",),  # the same patients
        ("trainer.checkpoint_seconds=1,2",),
    ],
)
def test_variants_that_come_to_the_same_thing_are_refused(planned, quick, twins):
    with pytest.raises(UserError, match="come to the same thing"):
        planned(*quick, *twins)
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    "axis", ["downsampling=maxpool,avgpool", "model.dropout=0.1,0.2", "model.activation=relu,gelu"]
)
def test_equal_weights_alone_do_not_make_twins(planned, quick, axis):
    assert len(planned(*quick, axis)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "model.depth=2,9"], "In model.depth=9: "),
        (["-m", "skip=none,repat"], "Did you mean 'repeat'"),
        (["-m", "data.fold=0,7"], "fold"),
        (["-m", "skip=none,repeat", "variant=one"], "has several"),
        (["-m", "trainer=ddp", "trainer.devices=2,3"], "does not divide among 3"),
        (["-m", "trainer=ddp", "trainer.num_nodes=2"], "needs a cluster"),
        (["-m", "hydra.launcher.runs_per_device=0"], "runs_per_device"),
        (["sweeps=skip"], "Add -m"),
        (["skip=none,repeat"], "Add -m"),
    ],
)
def test_a_mistake_in_any_cell_stops_the_study_before_it_starts(
    planned, quick, capsys, arguments, message
):
    assert train.main([*quick, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_the_record_grows_with_seeds_and_variants_and_forgets_other_settings(planned, quick):
    begin(planned(*quick, "skip=none,repeat", "seed=0,1"))
    begin(planned(*quick, "skip=repeat,projection", "seed=2"))
    grown = record()
    assert (len(grown.runs), len(grown.commands), grown.baseline) == (6, 2, "skip=none")
    assert list(grown.variants) == ["skip=none", "skip=repeat", "skip=projection"]

    with pytest.raises(UserError, match="come to the same thing"):
        planned(*quick, "stem=conv,patch,none", "skip=none", "seed=0")
    assert record() == grown

    planned(*quick, "skip=repeat,zero_pad", "seed=0", "trainer.max_steps=9")
    assert (len(record().runs), len(record().commands), record().baseline) == (2, 1, "skip=repeat")


def test_a_dry_run_lists_runs_and_costs_and_writes_nothing(quick, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    arguments = [*quick, "model.width=1,2", "seed=0,1", "trainer.max_steps=100000"]
    assert train.main(["--dry-run", *arguments]) == 0
    shown = capsys.readouterr().out
    network = prepare(configure(*quick, "model.width=2")).build_network()
    assert shown.count(f" {sum(weight.numel() for weight in network.parameters()):,} ") == 2
    assert "4 to train" in shown
    assert "roughly 0:00:00" not in shown
    assert not Path("outputs").exists()
