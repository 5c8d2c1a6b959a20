import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import segexp
from segexp import train
from segexp.errors import UserError
from segexp.records.folders import run_folders
from segexp.records.tables import read_table
from segexp.runs.ranks import Rank
from segexp.specs.train import TrainerSpec

# Without momentum or decay, a step of SGD is the gradient.
GRADIENT = (
    *("optim=sgd", "optim.momentum=0", "optim.weight_decay=0", "optim.warmup=0", "optim.lr=0.1"),
    *("model.norm=group", "loss=dice_ce", "trainer.precision=fp32", "trainer.max_steps=2"),
)


def test_two_ranks_train_like_one_and_a_failed_job_spares_the_others(
    quick, probe, diary, weights, no_report
):
    gains = ["downsampling.options.gain=1,2,3", "+downsampling.options.fates={g2:raise}"]
    ddp = ["trainer=ddp", "trainer.devices=2"]
    assert train.main(["-m", *quick, *GRADIENT, *probe, *gains, *ddp]) == 1
    folders = run_folders(Path("outputs/study"))
    assert [folder.summary.exists() for folder in folders] == [True, False, True]
    assert "made to fail" in folders[1].log.read_text()
    seen = {(entry["gain"], entry["rank"], entry["slices"]) for entry in diary()}
    assert seen == {(gain, rank, 2) for gain in (1, 2, 3) for rank in (0, 1)}
    assert len({entry["pid"] for entry in diary()}) == 6

    alone = segexp.fit(*quick, *GRADIENT, "downsampling=maxpool")
    untrained = segexp.fit(*quick, *GRADIENT, "downsampling=maxpool", "optim.lr=1e-30")
    step = weights(alone) - weights(untrained)
    assert torch.dist(weights(folders[0]), weights(alone)) < 1e-4 * step.norm()
    one, two = (read_table(folder.cases) for folder in (alone, folders[0]))
    assert one[["case", "class"]].equals(two[["case", "class"]])
    assert one["dice"].to_list() == pytest.approx(two["dice"].to_list(), abs=1e-3)


def test_two_ranks_train_a_3d_network_like_one(quick, weights):
    run = (*quick, *GRADIENT, "model=unet3d")
    two = segexp.fit(*run, "trainer=ddp", "trainer.devices=2", "output_dir=two")
    one, untrained = segexp.fit(*run), segexp.fit(*run, "optim.lr=1e-30")
    assert torch.dist(weights(two), weights(one)) < 1e-4 * torch.dist(
        weights(one), weights(untrained)
    )


def slurm_rank(monkeypatch, trainer, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    return Rank.of_this_process(TrainerSpec(strategy="ddp", **trainer), False, Path())


def test_a_batch_script_with_one_task_still_gets_every_rank(monkeypatch):
    assert not slurm_rank(monkeypatch, {"devices": 2}, NTASKS=1, JOB_ID=5).started_by_slurm


def test_tasks_on_several_nodes_number_themselves_and_meet_afresh_after_a_requeue(monkeypatch):
    shape = {"devices": 4, "num_nodes": 2}
    rank = slurm_rank(monkeypatch, shape, STEP_NUM_TASKS=8, STEP_NUM_NODES=2, NODEID=1, LOCALID=2)
    assert rank.number == 6
    assert slurm_rank(monkeypatch, shape, NODEID=0).meeting == rank.meeting
    assert slurm_rank(monkeypatch, shape, RESTART_COUNT=1).meeting != rank.meeting
    with pytest.raises(UserError, match="--nodes=2 --ntasks-per-node=4"):
        slurm_rank(monkeypatch, shape, STEP_NUM_TASKS=2)


def test_the_store_waits_as_long_as_the_group_and_no_variable_is_left(tmp_path):
    before = dict(os.environ)
    with Rank(TrainerSpec(), False, tmp_path / "meeting").joined():
        store = torch.distributed.distributed_c10d._get_default_store()
        assert store.timeout == timedelta(minutes=30)
    assert dict(os.environ) == before
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("error", "code", "shown"),
    [
        (MemoryError("made to fail"), 1, "MemoryError: made to fail"),
        (UserError("A mistake."), 1, "Error on rank 1: A mistake."),
        (SystemExit(143), 143, ""),
    ],
)
def test_a_failing_nccl_rank_prints_and_exits_without_leaving_the_group(
    error, code, shown, tmp_path, monkeypatch, capsys
):
    """With a stand-in for NCCL, whose `destroy_process_group` would wait for the other ranks."""

    class Exited(BaseException):
        pass

    def exit_now(code):
        raise Exited(code)

    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *a, **k: None)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: pytest.fail("hangs"))
    monkeypatch.setattr(os, "_exit", exit_now)
    rank = Rank(TrainerSpec(strategy="ddp", devices=2), True, tmp_path / "meeting", local=1)
    with pytest.raises(Exited) as exited, rank.joined():
        raise error
    assert exited.value.args == (code,)
    assert shown in capsys.readouterr().err
