"""Several runs in one process, each in a thread and on a CUDA stream of its own.

A GPU overlaps the streams of one process, where processes only take turns on it. One lane runs
Python at a time, and gives way between steps, so that generators, figures and the capture of a
graph each see a single run.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

stopping = threading.Event()  # signals reach only the main thread, which passes them on by this


class _FairLock:
    """First come, first served. A plain lock goes back to the thread that has just released it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[threading.Event] = deque()  # the holder, and then those who wait

    def acquire(self) -> None:
        called = threading.Event()
        with self._guard:
            self._queue.append(called)
            self._queue[0].set()
        called.wait()

    def release(self) -> None:
        with self._guard:
            self._queue.popleft()
            if self._queue:
                self._queue[0].set()


class _Lane(threading.local):
    on_turn: Callable[[], object] | None = None
    generator: torch.Generator | None = None


_turn, _lane = _FairLock(), _Lane()


@contextmanager
def lane(on_turn: Callable[[], object]) -> Iterator[None]:
    """Do the block in turns with other threads' lanes. `on_turn` is called as each turn begins."""
    _lane.on_turn = on_turn
    try:
        _take_turn()
        if _lane.generator is None and torch.cuda.is_available():
            torch.cuda.set_stream(torch.cuda.Stream())  # for this thread, and for good
            _lane.generator = torch.cuda.default_generators[0].clone_state()
            torch.cuda.default_generators[0].graphsafe_set_state(_lane.generator)
        yield
    finally:
        _lane.on_turn = None
        _turn.release()


@contextmanager
def giving_way() -> Iterator[None]:
    """Let other lanes run during this block, which may only wait. Outside a lane it is idle."""
    if _lane.on_turn is None:
        yield
        return
    _turn.release()
    try:
        yield
    finally:
        _take_turn()


def _take_turn() -> None:
    _turn.acquire()
    if _lane.generator is not None:  # or one run's graph would draw its dropout by another's seed
        torch.cuda.default_generators[0].graphsafe_set_state(_lane.generator)
    if _lane.on_turn:
        _lane.on_turn()
