"""Readying a run's folder, so that going on with the run makes again whatever is damaged."""

import logging
from typing import Protocol

from pydantic import BaseModel

from segexp.errors import UserError
from segexp.files import file_error
from segexp.records.damage import checkpoint_damage, damaged_records
from segexp.records.folders import RunFolder
from segexp.records.formats import Summary
from segexp.runs.fingerprint import has_todays_code, spec_code
from segexp.specs.train import JobSpec, TrainSpec
from segexp.user_code import require_current

log = logging.getLogger(__name__)


class AnyJob(Protocol):
    @property
    def spec(self) -> JobSpec: ...

    @property
    def folder(self) -> RunFolder: ...


class _KeptEncoders(BaseModel):
    """The part of a pretraining run's summary that names its files."""

    encoders: dict[str, object] = {}


def what_needs_repair(job: AnyJob) -> list[str]:
    """A sentence for each damaged record. A run that has not got to its end yet lacks none."""
    folder = job.folder
    if folder.summary.exists() or folder.cases.exists():
        return damaged_records(
            folder, Summary if isinstance(job.spec, TrainSpec) else _KeptEncoders
        )
    damage = folder.checkpoint.exists() and checkpoint_damage(folder.checkpoint)
    return [damage] if damage else []


def repair(job: AnyJob) -> None:
    """Call this with the folder locked, before training or scoring."""
    folder = job.folder
    if not job.spec.reuse_across_code and not has_todays_code(folder, job.spec):
        raise UserError("The code of this run was edited while it waited. Repeat the command.")
    require_current(spec_code(job.spec))
    faults = what_needs_repair(job)
    # Only training makes an encoder, so a run that has lost one starts afresh too.
    trained = (str(folder.checkpoint), str(folder.encoders))
    afresh = any(fault.startswith(trained) for fault in faults)
    for fault in faults:
        log.warning("%s The run is %s again.", fault, "trained" if afresh else "scored")
    if afresh:
        try:
            if folder.checkpoint.exists():
                folder.checkpoint.replace(f"{folder.checkpoint}.damaged")
            folder.summary.unlink(missing_ok=True)
        except OSError as error:
            raise file_error("write to", folder.path, error) from error
