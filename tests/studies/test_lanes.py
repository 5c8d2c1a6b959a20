"""Runs that share a process. Without a GPU they take the same turns, with no streams."""

from pathlib import Path

import pytest
import torch

import segexp
from segexp import train
from segexp.cli.compose import configure
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import run_folders
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.studies.launch.workers import Worker, start_server

STUDY = Path("outputs/study")


@pytest.fixture
def stand_in_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    monkeypatch.setattr("segexp.studies.launch.slots.usable_gpus", lambda _: 1)
    monkeypatch.setattr("segexp.studies.launch.slots.least_gpu_memory_bytes", lambda: 2**36)


def test_runs_in_one_process_take_turns_and_end_as_they_would_alone(
    quick, probe, diary, stand_in_gpu, no_report, weights
):
    options = [*quick, "trainer.max_steps=6", "model.dropout=0.2"]
    assert train.main(["-m", *options, *probe, "downsampling.options.gain=1,2,3"]) == 0
    assert len({entry["pid"] for entry in diary()}) == 1
    gains = [entry["gain"] for entry in diary()]
    assert gains[6:12] == gains[6:9] * 2 and set(gains[6:9]) == {1, 2, 3}
    folders = run_folders(STUDY)
    assert [folder.log.read_text().count("Step 6/6") for folder in folders] == [1, 1, 1]
    alone = segexp.fit(*options, "output_dir=alone")
    assert torch.equal(weights(folders[0]), weights(alone))


def test_a_run_that_kills_its_process_fails_alone(quick, probe, stand_in_gpu, no_report, capsys):
    arguments = ["-m", *quick, *probe, "trainer.max_steps=2", "downsampling.options.gain=1,2,3"]
    assert train.main([*arguments, "+downsampling.options.fates={g1:raise,g2:kill}"]) == 1
    shown = capsys.readouterr().out
    assert "gain=1 fold 0 seed 0: failed. MemoryError: made to fail" in shown
    assert "gain=2 fold 0 seed 0: failed. Killed" in shown
    assert [folder.summary.exists() for folder in run_folders(STUDY)] == [False, False, True]


def test_sigterm_saves_every_run_of_the_process(quick):
    jobs = [prepare(configure(*quick, "trainer.max_steps=900", f"seed={seed}")) for seed in (0, 1)]
    start_server([job.spec for job in jobs])
    worker = Worker({}, threads=1, streams=2)
    steps = dict.fromkeys(map(worker.give, jobs), 0)
    while min(steps.values()) < 10:
        steps.update([worker.connection.recv()])
    worker.process.terminate()
    worker.process.join(60)
    assert worker.close() == 143
    for job in jobs:
        assert 10 <= read_checkpoint(job.folder.checkpoint)["segexp"]["steps_done"] < 900


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_graphs_on_streams_of_their_own_train_as_they_would_alone(quick, no_report):
    options = [*quick, "trainer.accelerator=gpu", "trainer.max_steps=60", "optim.lr=0.003"]
    options += ["model.dropout=0.3", "trainer.precision=fp32"]
    launcher = "hydra.launcher.runs_per_device=3"
    assert train.main(["-m", *options, launcher, "seed=0,1,2,3"]) == 0
    for seed, folder in enumerate(run_folders(STUDY)):
        log = folder.log.read_text()
        assert log.count("Started") == 1 and "without a CUDA graph" not in log, log
        alone = segexp.fit(*options, f"seed={seed}", "output_dir=alone")
        losses = [read_table(one.history)["loss"].tolist() for one in (folder, alone)]
        assert losses[0] == pytest.approx(losses[1], rel=0.01)
