"""The way from a run to a `sender`: a process of its own, or the one that its study shares.

Starting W&B takes most of a second, and one more run in a started process a few hundredths.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from segexp.environment import environment

_ADDRESS = "SEGEXP_WANDB_SENDER"  # tells a study's processes where its sender listens
_QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
_SECONDS_TO_END = 10


class SenderProcess:
    """Takes one run's messages on its input or, given a listening socket, many runs' there."""

    def __init__(self, *listener: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "segexp.tracking.sender", *map(str, listener)],
            stdin=subprocess.PIPE,
            pass_fds=listener,
            env=os.environ | _QUIET | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for training to answer
        )
        assert self.process.stdin
        self.input = self.process.stdin

    def write(self, message: bytes) -> None:
        self.input.write(message)
        self.input.flush()

    def wait(self, seconds: float) -> None:
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired as error:
            raise TimeoutError from error

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.input.close()


class SenderConnection:
    def __init__(self, address: str) -> None:
        with ExitStack() as on_failure:
            self.socket = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            self.socket.connect(address)
            on_failure.pop_all()

    def write(self, message: bytes) -> None:
        self.socket.sendall(message)

    def wait(self, seconds: float) -> None:
        """The sender hangs up when the run's record is whole."""
        self.socket.settimeout(seconds)
        with suppress(ConnectionError):
            self.socket.recv(1)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # ends a write that is stuck
        self.socket.close()


def open_channel() -> SenderProcess | SenderConnection:
    with suppress(KeyError, OSError):  # outside a study, or its sender is gone
        return SenderConnection(os.environ[_ADDRESS])
    return SenderProcess()


@contextmanager
def shared_sender() -> Iterator[None]:
    """One sender for the runs of this process and of those that it starts, where sockets allow."""
    with ExitStack() as stack:
        if hasattr(socket, "AF_UNIX"):
            with suppress(OSError):
                stack.enter_context(_listening_sender())
        yield


@contextmanager
def _listening_sender() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:  # which only this user can enter
        address = f"{folder}/sender"
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            sender = SenderProcess(listener.fileno())
        with closing(sender), environment({_ADDRESS: address}):
            try:
                yield
            finally:
                sender.input.close()
                with suppress(TimeoutError):
                    sender.wait(_SECONDS_TO_END)
