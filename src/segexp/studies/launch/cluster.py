"""Asking SLURM about its partitions and its queue."""

import os
import subprocess

from segexp.errors import UserError


def job_states(timeout_seconds: float | None = None) -> dict[str, tuple[str, str]]:
    """The user's jobs in the queue, hidden partitions included: each one's state and its reason."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i|%T|%r"]
    rows = (line.split("|", 2) for line in _ask(command, timeout_seconds).splitlines())
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}


def has_gpus(partitions: str | None) -> bool:
    """In any of these comma-separated partitions, or else in the default one."""
    for line in _ask(["sinfo", "--all", "--noheader", "--format=%P|%G"]).splitlines():
        name, _, resources = line.partition("|")
        chosen = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if chosen and "gpu" in resources:
            return True
    return False


def _ask(command: list[str], timeout_seconds: float | None = None) -> str:
    # A user's defaults for these commands would hide partitions and jobs.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("SINFO_", "SQUEUE_"))}
    try:
        return subprocess.run(
            command, env=plain, capture_output=True, text=True, check=True, timeout=timeout_seconds
        ).stdout
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not installed. Run this on a SLURM login node.") from None
    except subprocess.TimeoutExpired:
        raise UserError("SLURM does not answer.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"SLURM does not answer: {' '.join(error.stderr.split())}") from None
