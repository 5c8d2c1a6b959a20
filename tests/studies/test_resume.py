"""SEGEXP_TEST_KILLS=20 makes the long version."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import segexp
from segexp import train
from segexp.cli.compose import configure
from segexp.errors import UserError
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import run_folders
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.runs.run import run
from segexp.studies.launch.workers import Worker, start_server

KILLS = int(os.environ.get("SEGEXP_TEST_KILLS", 3))
STEPS = 20 * KILLS + 40


@pytest.fixture(scope="module")
def restless(quick):
    """Everything that is random, and a checkpoint at every step, so that kills land in writes."""
    noisy = ("model.dropout=0.1", "augment=strong", "trainer.checkpoint_seconds=0")
    return (*quick, *noisy, f"trainer.max_steps={STEPS}")


@pytest.fixture(scope="module")
def undisturbed(restless, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    return segexp.fit(*restless, f"output_dir={output}", "trainer.checkpoint_seconds=60")


def start(job):
    start_server([job.spec])
    worker = Worker({}, threads=1)
    worker.give(job)
    return worker


def steps_saved(folder):
    if not folder.checkpoint.exists():
        return 0
    return read_checkpoint(folder.checkpoint)["segexp"]["steps_done"]


def assert_same_run(folder, other, weights):
    assert torch.equal(weights(folder), weights(other))
    assert folder.cases.read_bytes() == other.cases.read_bytes()
    assert read_table(folder.history)["loss"].equals(read_table(other.history)["loss"])


def test_a_run_killed_at_random_moments_ends_bit_identical(
    restless, undisturbed, weights, wait_until
):
    job, rng, resumed_from = prepare(configure(*restless)), random.Random(0), []
    for _ in range(KILLS):
        worker = start(job)
        resumed_from.append(worker.connection.recv())
        goal = resumed_from[-1] + rng.randint(1, 8)
        wait_until(lambda goal=goal: steps_saved(job.folder) >= goal)
        time.sleep(rng.uniform(0, 0.05))
        assert worker.close(patience_seconds=0) == -signal.SIGKILL
    assert resumed_from == sorted(set(resumed_from))
    run(job)
    assert_same_run(job.folder, undisturbed, weights)
    assert not [*job.folder.path.rglob(".partial-*")]


def test_sigterm_saves_and_wandb_goes_on_under_the_same_id(restless, undisturbed, weights):
    job = prepare(configure(*restless, "trainer.checkpoint_seconds=999", "logger=wandb"))
    worker = start(job)
    while worker.connection.recv() < 10:
        pass
    worker.process.terminate()
    assert worker.close() == 143
    assert 10 <= steps_saved(job.folder) < STEPS

    # Two at once: one trains, and the other waits for it and finds the run done.
    workers, progress = [start(job), start(job)], []
    for worker in workers:
        progress.append([*iter(worker.connection.recv, None)])
        worker.close()
    assert sorted(map(bool, progress)) == [False, True]
    assert_same_run(job.folder, undisturbed, weights)
    logged = [file.name for file in job.folder.path.glob("wandb/offline-*/*.wandb")]
    assert (len(logged), len(set(logged))) == (2, 1)


def test_a_full_disk_and_a_damaged_checkpoint_are_named_and_nothing_is_lost(
    restless, undisturbed, weights, monkeypatch
):
    job, write = prepare(configure(*restless)), Path.write_bytes
    handler = signal.getsignal(signal.SIGINT)  # ignored, under nohup

    def fill_up(path, content):
        if path.suffix == ".ckpt" and steps_saved(job.folder) == 2:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(UserError, match=r"last\.ckpt: No space left"):
        run(job)
    assert steps_saved(job.folder) == 2
    assert signal.getsignal(signal.SIGINT) is handler

    damaged = job.folder.checkpoint.read_bytes()[:-500]
    write(job.folder.checkpoint, damaged)
    monkeypatch.setattr(Path, "write_bytes", write)
    run(job)
    assert job.folder.checkpoint.with_suffix(".ckpt.damaged").read_bytes() == damaged
    assert_same_run(job.folder, undisturbed, weights)


def test_a_3d_run_that_crashed_ends_bit_identical(restless, weights):
    options = (*restless, "model=unet3d", "augment.slice_zoom=1.2", "trainer.max_steps=6")
    job = prepare(configure(*options))

    def crash(step, *_):
        if step >= 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(job, crash)
    assert 0 < steps_saved(job.folder) < 6
    run(job)
    assert_same_run(job.folder, segexp.fit(*options, "output_dir=undisturbed"), weights)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_study_that_is_interrupted_or_killed_leaves_no_orphan_and_ends_with_the_same_scores(
    restless, undisturbed, probe, diary, weights, wait_until, no_report
):
    arguments = ["-m", *restless, *probe, "seed=0,1", "trainer.checkpoint_seconds=0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    rng = random.Random(0)
    for number in [signal.SIGINT, *[signal.SIGKILL] * (KILLS // 10)]:
        goal = len(diary()) + rng.randint(10, 40)
        study = subprocess.Popen(
            [sys.executable, "-m", "segexp.train", *arguments],
            env=environment,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda goal=goal, study=study: len(diary()) >= goal or study.poll())
        os.killpg(study.pid, number)
        errors = study.communicate()[1]
        if number == signal.SIGINT:
            assert (study.returncode, errors) == (130, b"Interrupted.\n")
            assert not any(is_alive(entry["pid"]) for entry in diary())
        wait_until(lambda: not any(is_alive(entry["pid"]) for entry in diary()), seconds=60)
    folders = run_folders(Path("outputs/study"))
    assert not all(folder.summary.exists() for folder in folders)
    assert train.main(arguments) in (0, 3)
    first, second = run_folders(Path("outputs/study"))
    assert_same_run(first, undisturbed, weights)
    assert second.read_summary().steps == STEPS
