"""Running a study on this machine: a queue of runs, and a slot for each as one comes free."""

import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

from segexp.files import is_locked
from segexp.studies.launch.slots import Slots
from segexp.studies.launch.workers import SECONDS_TO_SAVE, Worker
from segexp.studies.states import RunState

_REFRESH_SECONDS = 0.5

Devices = tuple[str, ...]


class LocalQueue:
    def __init__(self, runs: Sequence[RunState], slots: Slots, runs_per_process: int) -> None:
        self.slots, self.runs_per_process = slots, runs_per_process
        self.waiting = [run for run in runs if run.state == "queued"]
        self.busy: dict[Worker, tuple[RunState, Devices]] = {}
        self.spare: dict[Worker, Devices] = {}
        self.leaving: list[Worker] = []

    def run(self, on_change: Callable[[], None]) -> None:
        try:
            while self.waiting or self.busy:
                self._fill_slots()
                on_change()
                ready = wait([worker.connection for worker in self.busy], _REFRESH_SECONDS)
                for worker in [worker for worker in self.busy if worker.connection in ready]:
                    self._hear(worker)
            on_change()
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
        while self.spare:
            self._dismiss(self.spare.popitem()[0])
        for worker in [worker for worker in self.leaving if not worker.process.is_alive()]:
            self.leaving.remove(worker)
            worker.close()

    def _dismiss(self, worker: Worker) -> None:
        worker.dismiss()
        self.leaving.append(worker)

    def _start(self, run: RunState, devices: Devices) -> None:
        worker = next((worker for worker, own in self.spare.items() if own == devices), None)
        if worker:
            del self.spare[worker]
        else:
            gpus = ",".join(devices) if self.slots.on_gpus else ""
            worker = Worker({"CUDA_VISIBLE_DEVICES": gpus}, self.slots.threads)
        self.waiting.remove(run)
        self.busy[worker] = run, devices
        run.state, run.log = "running", run.job.folder.log
        run.place = f"GPU {','.join(devices)}" if self.slots.on_gpus else "CPU"
        worker.give(run.job)

    def _hear(self, worker: Worker) -> None:
        run, devices = self.busy[worker]
        try:
            message = worker.connection.recv()
        except EOFError, ConnectionError:
            message = _cause_of_death(worker.close())
        if isinstance(message, int):
            run.steps_done = message
            return
        if message is not None:
            worker.close()
        elif worker.runs < self.runs_per_process:
            self.spare[worker] = devices
        else:
            self._dismiss(worker)
        del self.busy[worker]
        self.slots.release(devices)
        if message is None:
            run.finish()
        else:
            run.fail(message)

    def _stop(self) -> None:
        """Give each run time to save a checkpoint. A second Ctrl-C does not wait."""
        workers = [*self.busy, *self.spare, *self.leaving]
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
