"""One of a study's runs, whose failure must cost only itself."""

import logging
import math
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from segexp.errors import UserError

if TYPE_CHECKING:
    from segexp.runs.job import Job

OnProgress = Callable[[int, int, float], None]


def attempt(job: Job, on_progress: OnProgress) -> str | None:
    """None, or the failure in one line."""
    from segexp.runs.run import run

    try:
        run(job, on_progress)
    except Exception as error:
        return report_failure(error)
    return None


def report_failure(error: Exception) -> str:
    """Print all that is known, and return the first line."""
    expected = isinstance(error, UserError)
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    with suppress(OSError):  # a full disk may be the failure
        print(f"Error: {message}" if expected else traceback.format_exc(), flush=True)
    return message.strip().partition("\n")[0] or "It failed."


def logged_attempt(job: Job, on_step: Callable[[int], None] = lambda step: None) -> str | None:
    """For a process of the run's own, whose output is its log."""

    def on_progress(step: int, total: int, loss: float) -> None:
        with suppress(OSError):
            on_step(step)
            print(f"Step {step}/{total}" + ("" if math.isnan(loss) else f", loss {loss:.4f}"))

    logging.getLogger("segexp").setLevel(logging.INFO)
    logging.basicConfig(format="%(message)s")
    with suppress(OSError):
        print(f"Started {time.ctime()}.")
    failure = attempt(job, on_progress)
    with suppress(OSError):
        print(f"Ended {time.ctime()}.")
    return failure
