"""Running a study on this machine: a queue of runs, and a slot for each as one comes free."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from segexp.files import is_locked
from segexp.studies.launch.slots import Slots
from segexp.studies.launch.workers import SECONDS_TO_SAVE, Worker
from segexp.studies.states import RunState

_REFRESH_SECONDS = 0.5

Devices = tuple[str, ...]


@dataclass
class _Load:
    """What a worker has been given."""

    devices: Devices
    runs: dict[int, RunState] = field(default_factory=dict)  # those under way, by ticket
    room: float = math.inf  # for how many more


class LocalQueue:
    """Where runs share a process, a failure may be a neighbour's. So that run stays queued."""

    def __init__(
        self, runs: Sequence[RunState], slots: Slots, runs_per_process: float = math.inf
    ) -> None:
        self.slots, self.runs_per_process = slots, runs_per_process
        self.waiting = [run for run in runs if run.state == "queued"]
        self.loads: dict[Worker, _Load] = {}
        self.leaving: list[Worker] = []

    def run(self, on_change: Callable[[], None]) -> None:
        try:
            while self.waiting or self.loads:
                self._fill_slots()
                on_change()
                if self.waiting or self.loads:
                    ready = wait([worker.connection for worker in self.loads], _REFRESH_SECONDS)
                    for worker in [worker for worker in self.loads if worker.connection in ready]:
                        self._hear(worker)
        finally:
            self._stop()

    def _fill_slots(self) -> None:
        for run in list(self.waiting):
            if self.slots.booked.total() == self.slots.count:
                break
            # Another command is training that run, and waiting for it would waste a slot.
            if is_locked(run.job.folder.lock):
                continue
            if devices := self.slots.take(run.job.spec.trainer.devices):
                self._start(run, devices)
        for worker in [worker for worker, load in self.loads.items() if not load.runs]:
            del self.loads[worker]
            worker.dismiss()
            self.leaving.append(worker)
        for worker in [worker for worker in self.leaving if not worker.process.is_alive()]:
            self.leaving.remove(worker)
            worker.close()

    def _start(self, run: RunState, devices: Devices) -> None:
        worker = self._worker_on(devices)
        load = self.loads[worker]
        self.waiting.remove(run)
        run.state, run.log = "running", run.job.folder.log
        run.place = f"GPU {','.join(devices)}" if self.slots.on_gpus else "CPU"
        load.runs[worker.give(run.job)] = run
        load.room -= 1

    def _worker_on(self, devices: Devices) -> Worker:
        """One that has a stream free, or else a new one."""
        for worker, load in self.loads.items():
            if load.devices == devices and load.room and len(load.runs) < self.slots.streams:
                return worker
        gpus = ",".join(devices) if self.slots.on_gpus else ""
        worker = Worker({"CUDA_VISIBLE_DEVICES": gpus}, self.slots.threads, self.slots.streams)
        self.loads[worker] = _Load(devices, room=self.runs_per_process)
        return worker

    def _hear(self, worker: Worker) -> None:
        load = self.loads[worker]
        try:
            ticket, message = worker.connection.recv()
        except EOFError, ConnectionError:
            cause = _cause_of_death(worker.close())
            for ticket in list(load.runs):
                self._end(worker, ticket, cause)
            return
        if isinstance(message, int):
            load.runs[ticket].steps_done = message
        else:
            self._end(worker, ticket, message)

    def _end(self, worker: Worker, ticket: int, failure: str | None) -> None:
        load = self.loads[worker]
        run = load.runs.pop(ticket)
        self.slots.release(load.devices)
        if failure is None:
            run.finish()
            return
        load.room = 0  # CUDA may be unusable there
        if not load.runs:
            worker.close()
        if self.slots.streams > 1:
            run.state, run.place = "queued", ""
        else:
            run.fail(failure)

    def _stop(self) -> None:
        """Give each run time to save a checkpoint. A second Ctrl-C does not wait."""
        workers = [*self.loads, *self.leaving]
        deadline = time.monotonic() + SECONDS_TO_SAVE
        try:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                worker.close(patience_seconds=0)


def _cause_of_death(code: int | None) -> str:
    if code == -signal.SIGKILL:
        return "Killed, by a user or for want of memory."
    if code in (-signal.SIGTERM, 128 + signal.SIGTERM):
        return "Stopped by SIGTERM."
    return f"Crashed: {signal.strsignal(-code)}." if code and code < 0 else f"Exit code {code}."
