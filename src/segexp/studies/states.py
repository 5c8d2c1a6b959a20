"""Where each run of a study stands."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from segexp.records.formats import Status, Summary

if TYPE_CHECKING:
    from segexp.runs.job import Job


@dataclass(eq=False)
class RunState:
    job: Job
    state: Literal["queued", "running", "failed", "reusable"] | Status = "queued"
    place: str = ""  # its devices, or its job on the cluster
    slurm_job: str = ""
    steps_done: int = 0
    summary: Summary | None = None
    error: str = ""
    log: Path | None = None

    @staticmethod
    def of(job: Job) -> RunState:
        """As its folder stands."""
        from segexp.runs.results import is_done

        run = RunState(job)
        if is_done(job):
            run.finish()
        return run

    @property
    def name(self) -> str:
        return f"{self.job.variant} fold {self.job.spec.data.fold} seed {self.job.spec.seed}"

    @property
    def dice(self) -> float | None:
        scores = self.summary.scores if self.summary else {}
        return scores["val"].mean_dice if "val" in scores else None

    def finish(self) -> None:
        self.summary = self.job.folder.read_summary()
        self.state = self.summary.status

    def fail(self, error: str) -> None:
        self.state, self.error = "failed", error
