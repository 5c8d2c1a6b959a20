"""The queue, with stand-in GPU ids and workers that end in a random order."""

import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from segexp.errors import UserError
from segexp.records.folders import RunFolder
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainerSpec
from segexp.studies.launch import local
from segexp.studies.launch.slots import Slots
from segexp.studies.states import RunState

PROCESS = Mock()


class StandIn:
    def __init__(self, environment, threads):
        self.gpus = environment["CUDA_VISIBLE_DEVICES"].split(",")
        self.connection, self.job, self.runs, self.closed = self, None, 0, False
        self.process = PROCESS

    def give(self, job):
        assert not self.closed
        self.job, self.runs = job, self.runs + 1

    def recv(self):
        job, self.job = self.job, None
        if job.fate == "dies":
            raise EOFError
        return "It raised." if job.fate == "raises" else None

    def close(self, patience_seconds=None):
        self.closed = True
        return -9

    dismiss = close


@pytest.mark.parametrize("seed", range(25))
def test_no_slot_is_booked_twice_and_none_idles_while_a_job_could_use_it(seed, monkeypatch):
    rng, workers = random.Random(seed), []
    gpus, share = [f"GPU-{n}" for n in range(rng.randint(1, 5))], rng.randint(1, 3)
    widest, runs_per_process = rng.choice([1, len(gpus)]), rng.choice([1, 3])
    jobs = [
        SimpleNamespace(
            spec=SimpleNamespace(
                trainer=TrainerSpec(strategy="ddp", devices=rng.randint(1, widest))
            ),
            folder=RunFolder(Path(str(number))),
            fate=rng.choice(["finishes", "finishes", "raises", "dies"]),
        )
        for number in range(30)
    ]
    runs = list(map(RunState, jobs))

    def check_and_end_some(connections, timeout):
        busy = [worker for worker in workers if worker.job]
        load = Counter(gpu for worker in busy for gpu in worker.gpus)
        assert set(load) <= set(gpus) and max(load.values()) <= share
        assert all(len(set(worker.gpus)) == worker.job.spec.trainer.devices for worker in busy)
        assert all(worker.closed for worker in workers if not worker.job)
        free = sum(load[gpu] < share for gpu in gpus)
        assert all(t.job.spec.trainer.devices > free for t in runs if t.state == "queued")
        return rng.sample(busy, rng.randint(1, len(busy)))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus))
    monkeypatch.setattr("segexp.studies.launch.slots.usable_gpus", lambda _: len(gpus))
    monkeypatch.setattr(local, "Worker", lambda *a: workers.append(StandIn(*a)) or workers[-1])
    monkeypatch.setattr(local, "wait", check_and_end_some)
    monkeypatch.setattr(RunState, "finish", lambda run: setattr(run, "state", "finished"))
    slots = Slots.divide(LauncherSpec(runs_per_device=share), [job.spec.trainer for job in jobs])
    local.LocalQueue(runs, slots, runs_per_process).run(lambda: None)

    assert [t.state == "finished" for t in runs] == [job.fate == "finishes" for job in jobs]
    assert sum(worker.runs for worker in workers) == len(jobs)
    assert max(worker.runs for worker in workers) <= runs_per_process
    assert all(worker.closed for worker in workers)


@pytest.mark.parametrize(
    ("cores", "runs", "devices", "at_once", "threads"),
    [(16, 100, 1, 16, 1), (16, 4, 1, 4, 4), (16, 1, 1, 1, 16), (2, 3, 1, 1, 2), (8, 8, 2, 4, 1)],
)
def test_cores_are_divided_fairly(monkeypatch, cores, runs, devices, at_once, threads):
    monkeypatch.delenv("OMP_NUM_THREADS")
    trainer = TrainerSpec(accelerator="cpu", strategy="ddp", devices=devices)
    slots = Slots.divide(LauncherSpec(cores=cores), [trainer] * runs)
    assert (slots.count // devices, slots.threads) == (at_once, threads)


def test_a_run_wider_than_the_machine_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("segexp.studies.launch.slots.usable_gpus", lambda _: 1)
    with pytest.raises(UserError, match="1 GPUs are visible"):
        Slots.divide(LauncherSpec(), [TrainerSpec(strategy="ddp", devices=2)])
