"""The process that holds W&B runs, and reads calls to `Sender` from its input or from a socket.

W&B sets variables, hooks and handlers for its whole process, and can wait for the network.
Here none of that touches training, and the record is closed even if training is killed.
"""

import pickle
import secrets
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import wandb

from segexp.files import write_text
from segexp.tracking.account import find_account

# Everything that would send more than config, curves and scores: the terminal's text, paths,
# the command line, code and machine details.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "host": "",
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_SECONDS_ALONE = 900  # to upload once training is killed; otherwise training ends this sooner
_STARTING = threading.Lock()  # logging in and `init` change W&B's process-wide state


class Sender:
    run: wandb.Run | None = None

    def start(
        self, folder: Path, account: Mapping[str, Any], group: str, name: str, config: dict
    ) -> None:
        found = find_account(**account)
        if found.mode == "disabled":
            return
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        self.run = wandb.init(
            project=found.project,
            entity=found.entity,
            dir=folder,
            id=id_file.read_text(),
            resume="allow",  # offline too, or on syncing one part replaces the other
            reinit="create_new",
            group=group,
            name=name,
            config=config,
            settings=wandb.Settings(mode=found.mode, finish_timeout=_SECONDS_ALONE, **_PRIVATE),
        )
        # A resumed run repeats the steps since its checkpoint, which W&B's own counter refuses.
        self.run.define_metric("*", step_metric="step")

    def take(self, kind: str, values: dict[str, Any]) -> None:
        if kind == "start":
            with _STARTING:
                return self.start(**values)
        if self.run is None:
            return None
        match kind:
            case "metrics":
                self.run.log(values)
            case "summary":
                self.run.summary.update(values)
            case "histograms":
                step = {"step": values.pop("step")}
                self.run.log(step | {k: wandb.Histogram(np_histogram=v) for k, v in values.items()})
            case "images":
                self.run.log({key: wandb.Image(str(path)) for key, path in values.items()})
            case "tables":
                self.run.log({key: wandb.Table(**table) for key, table in values.items()})
            case "checkpoint":
                self.run.log_artifact(values["path"], f"checkpoint-{self.run.id}", "model")
        return None


def record_run(messages: BinaryIO) -> None:
    sender, exit_code = Sender(), 1
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # training was killed
        while True:
            kind, values = pickle.load(messages)
            if kind == "finish":
                exit_code = values["exit_code"]
                break
            try:
                sender.take(kind, values)
            except Exception as error:
                print(f"Warning: W&B failed, and the run goes on: {error}", file=sys.stderr)
    if sender.run:
        sender.run.finish(exit_code)


def record_runs(listener: socket.socket) -> None:
    """A thread for each run that connects, until the study closes this process's input."""
    threads = []

    def record(connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as messages:
            record_run(messages)

    while listener in select.select([listener, sys.stdin], [], [])[0]:
        threads.append(threading.Thread(target=record, args=[listener.accept()[0]]))
        threads[-1].start()
    listener.close()
    for thread in threads:
        thread.join()


def main() -> None:
    # SLURM signals all of a job's processes. Training answers, and then closes this one.
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGUSR2"):
            signal.signal(number, signal.SIG_IGN)
    if descriptor := sys.argv[1:]:
        record_runs(socket.socket(fileno=int(descriptor[0])))
    else:
        record_run(sys.stdin.buffer)


if __name__ == "__main__":
    main()
