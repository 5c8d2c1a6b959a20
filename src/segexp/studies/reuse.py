"""Taking a run's weights from another study that has trained it, as with a shared baseline."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segexp.errors import UserError
from segexp.files import file_lock
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import RunFolder, run_folders
from segexp.runs.job import Job
from segexp.studies.rates import TUNING_FOLDER
from segexp.training.callbacks.checkpoints import AtomicCheckpointIO


def reuse_checkpoints(jobs: Sequence[Job], outputs: Path) -> int:
    """Give each job that has not begun the checkpoint of a finished run with its key. Says how
    many got one. They are then scored like any trained run."""
    return sum(
        any(_copy_checkpoint(folder, job) for folder in folders)
        for job, folders in zip(jobs, trained_elsewhere(jobs, outputs), strict=True)
    )


def trained_elsewhere(jobs: Sequence[Job], outputs: Path) -> list[list[RunFolder]]:
    """For each job, the finished runs whose weights it may take."""
    by_name = defaultdict(list)
    for study in sorted([*outputs.glob("*/"), *outputs.glob(f"*/{TUNING_FOLDER}")]):
        for folder in run_folders(study):
            if folder.summary.exists() and folder.checkpoint.exists():
                by_name[folder.path.name].append(folder)
    return [
        [] if job.folder.path.exists() or _must_train(job) else by_name[job.folder.path.name]
        for job in jobs
    ]


def _must_train(job: Job) -> bool:
    """A user's code may read or write files that the key knows nothing of."""
    return job.spec.trainer.record_gradients or bool(job.fingerprint.user_code)


def _copy_checkpoint(source: RunFolder, job: Job) -> bool:
    with suppress(UserError):  # it is damaged, or another command has the job
        checkpoint = read_checkpoint(source.checkpoint)
        checkpoint["segexp"]["config"] = job.spec.model_dump(mode="json")
        with file_lock(job.folder.lock, wait=False):
            AtomicCheckpointIO().save_checkpoint(checkpoint, job.folder.checkpoint)
        return True
    return False
