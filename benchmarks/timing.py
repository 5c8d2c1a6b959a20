"""The benchmarks' clocks: one for a whole command, and one for a block of Python."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

UNTIMED_STEPS = 20  # rates are measured after these


@dataclass
class Timing:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_mb: float = 0.0  # these two are for commands only
    last_line: str = ""


def time_command(*command, allowed_codes=(0,)):
    """Its output is shown only if it fails. CPU time includes the processes that it waited for."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            [*map(str, command)], stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(status) not in allowed_codes:
            errors.seek(0)
            sys.exit(output + errors.read())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    last_line = output.strip().rpartition("\n")[2]
    return Timing(seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 2**20, last_line)


def time_python(*arguments, allowed_codes=(0,)):
    return time_command(sys.executable, *arguments, allowed_codes=allowed_codes)


def time_peer(*arguments):
    """What monai_peer.py found, and its whole command's `seconds`."""
    timing = time_python(Path(__file__).with_name("monai_peer.py"), *arguments)
    return json.loads(timing.last_line) | {"seconds": timing.seconds}


@contextmanager
def stopwatch():
    """Its `Timing` is filled in when the block ends."""
    timing, start, cpu_start = Timing(), time.perf_counter(), time.process_time()
    yield timing
    timing.seconds = time.perf_counter() - start
    timing.cpu_seconds = time.process_time() - cpu_start
