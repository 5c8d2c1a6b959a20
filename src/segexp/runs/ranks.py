"""The ranks of one run. Rank 0 starts the others itself, unless `srun` has started them all.

Lightning would start a rank by repeating the command line, which in a study is another run's.
Here each rank is handed the work itself, and they meet through a file, so no port can be mixed up.
"""

import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as distributed
from pytorch_lightning.plugins.environments import LightningEnvironment

from segexp.allocator import keep_freed_memory
from segexp.environment import environment
from segexp.errors import UserError
from segexp.specs.train import TrainerSpec

_TIMEOUT = timedelta(minutes=30)  # the others wait while rank 0 validates
_SECONDS_TO_NOTICE = 20
_FOLLOW = "from segexp.runs.ranks import serve; serve()"


@dataclass(frozen=True)
class Rank:
    trainer: TrainerSpec
    cuda: bool
    meeting: Path
    node: int = 0
    local: int = 0
    started_by_slurm: bool = False

    @staticmethod
    def of_this_process(trainer: TrainerSpec, cuda: bool, folder: Path) -> Rank:
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) if trainer.world_size > 1 else 1
        if cuda and trainer.devices > (visible := torch.cuda.device_count()):
            raise UserError(f"trainer.devices={trainer.devices}, but {visible} GPUs are visible.")
        if tasks == trainer.num_nodes == 1:
            return Rank(trainer, cuda, folder / f".ranks-{secrets.token_hex(4)}")
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        node, local = (int(os.environ.get(f"SLURM_{name}ID", 0)) for name in ("NODE", "LOCAL"))
        if (tasks, nodes) != (trainer.world_size, trainer.num_nodes) or local >= trainer.devices:
            raise UserError(
                f"This run needs srun --nodes={trainer.num_nodes} "
                f"--ntasks-per-node={trainer.devices}, or -m hydra/launcher=slurm."
            )
        attempt = (
            os.environ.get(f"SLURM_{n}", "0") for n in ("JOB_ID", "RESTART_COUNT", "STEP_ID")
        )
        meeting = folder / f".ranks-{'-'.join(attempt)}"
        return Rank(trainer, cuda, meeting, node, local, started_by_slurm=True)

    @property
    def number(self) -> int:
        return self.node * self.trainer.devices + self.local

    @contextmanager
    def joined(self) -> Iterator[None]:
        self.meeting.parent.mkdir(parents=True, exist_ok=True)
        loopback = socket.if_indextoname(1)
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") * (self.trainer.num_nodes == 1)
        with environment(dict.fromkeys(names, loopback)):
            if self.cuda:
                torch.cuda.set_device(self.local)
            store = distributed.FileStore(str(self.meeting), self.trainer.world_size)
            store.set_timeout(_TIMEOUT)  # the group's does not reach a store that is passed in
            distributed.init_process_group(
                "nccl" if self.cuda else "gloo",
                store=store,
                rank=self.number,
                world_size=self.trainer.world_size,
                timeout=_TIMEOUT,
            )
            try:
                yield
            except BaseException as error:
                if self.cuda:
                    _abandon(self.number, error)
                distributed.destroy_process_group()
                raise
            distributed.destroy_process_group()


def _abandon(rank: int, error: BaseException) -> NoReturn:
    """Leaving an NCCL group waits for ranks that wait for this one. They end when it does."""
    code = 1
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        code = error.code
    elif isinstance(error, UserError):
        print(f"Error on rank {rank}: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


class StartedRanks(LightningEnvironment):
    """Tells Lightning that the ranks exist, and keeps it from guessing by SLURM's variables."""

    def __init__(self, devices: int) -> None:
        super().__init__()
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.node, self.local = divmod(rank, devices)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def node_rank(self) -> int:
        return self.node

    def local_rank(self) -> int:
        return self.local


@contextmanager
def as_rank_zero(rank: Rank, work: Callable[[], object]) -> Iterator[None]:
    """Be rank 0 of a group whose other ranks do `work`, which must pickle."""
    with ExitStack() as stack:
        for stale in set(rank.meeting.parent.glob(".ranks-*")) - {rank.meeting}:
            stale.unlink(missing_ok=True)
        if rank.trainer.world_size > 1:
            if not rank.started_by_slurm:
                stack.enter_context(_followers(rank, work))
            stack.enter_context(rank.joined())
        yield


@contextmanager
def _followers(leader: Rank, work: Callable[[], object]) -> Iterator[None]:
    threads = torch.get_num_threads()
    # A study has divided the cores already, and says so as a user would.
    each = threads if "OMP_NUM_THREADS" in os.environ else max(threads // leader.trainer.devices, 1)
    variables = {"OMP_NUM_THREADS": str(each), "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _FOLLOW],
            stdin=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,  # Ctrl-C is for rank 0 to answer
        )
        for _ in range(1, leader.trainer.devices)
    ]
    over = threading.Event()
    try:
        for local, process in enumerate(processes, start=1):
            orders = pickle.dumps((replace(leader, local=local), work))
            threading.Thread(target=_watch, args=(process, orders, over), daemon=True).start()
        torch.set_num_threads(each)
        yield
    finally:
        over.set()
        torch.set_num_threads(threads)
        for process in processes:
            process.kill()
            process.wait()


def _watch(process: subprocess.Popen[bytes], orders: bytes, over: threading.Event) -> None:
    """NCCL, and any backend before the ranks have met, would wait long for a rank that is dead."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(orders)
        process.stdin.flush()
        process.wait()
    if process.wait() and not over.wait(_SECONDS_TO_NOTICE):
        print(f"Error: a rank ended with exit code {process.returncode}.", file=sys.stderr)
        os._exit(1)


def serve() -> None:
    """A follower's life. Its input is a pipe from rank 0, and it ends when that closes."""

    def end_with_the_leader() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    keep_freed_memory()
    rank, work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_the_leader, daemon=True).start()
    try:
        with rank.joined():
            work()
    except UserError as error:
        sys.exit(f"Error on rank {rank.number}: {error}")
