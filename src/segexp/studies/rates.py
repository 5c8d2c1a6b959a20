"""`tune=lr`: the short runs that choose each variant's learning rate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segexp.errors import UserError
from segexp.records.folders import run_folders
from segexp.records.formats import TunedRate
from segexp.runs.fingerprint import scoring_fingerprint
from segexp.runs.job import Job
from segexp.specs.base import AxisValue
from segexp.specs.logger import LoggerSpec
from segexp.specs.naming import axes_of
from segexp.specs.train import TrainSpec
from segexp.statistics import tuning
from segexp.studies.cells import updated
from segexp.studies.grid import Grid
from segexp.studies.planning import Planner
from segexp.studies.states import RunState
from segexp.studies.sweep_files import RATE_FACTOR

TUNING_FOLDER = "tuning"

_PAPERS = {"charmchi2018", "hidy2023"}


def is_tuned(grid: Grid) -> bool:
    """By default for a sweep file, unless it has a say in the rate or follows a paper."""
    if varied := {"optim.lr", RATE_FACTOR} & grid.axes.keys():
        if grid.sweep.tune == "lr":
            raise UserError(f"tune=lr chooses the rate, and {min(varied)} is an axis. Drop one.")
        return False
    if grid.sweep.tune:
        return grid.sweep.tune == "lr"
    chosen = [axes_of(variant.overrides.values()) for variant in grid.variants.values()]
    settled = any("optim.lr" in one or one.get("experiment") in _PAPERS for one in chosen)
    return bool(grid.files) and not settled


def tuning_fold(study: Path, folds: Sequence[AxisValue]) -> AxisValue:
    """Once begun it stays, so that adding a fold to a study changes no rate."""
    begun = [folder.fold for folder in run_folders(study / TUNING_FOLDER) if folder.has_plain_name]
    return min(begun or folds, key=lambda fold: (fold == "all", fold))


def describe_tuning(fold: AxisValue) -> str:
    return (
        f"Each variant's rate was chosen on a ladder with steps of {tuning.RUNG}, from "
        f"{len(tuning.TUNING_SEEDS)} runs a rate, with seeds of their own and "
        f"{tuning.TUNING_SHARE:.0%} of the steps. They were scored on a fifth of the training "
        f"patients of fold {fold}, and do not enter the verdict."
    )


@dataclass
class RateSearch:
    """One variant's ladder. It is read from the runs on disk, so it resumes wherever it was."""

    spec: TrainSpec  # a run at the shared rate, in the fold to tune in
    study: Path
    planner: Planner
    _rungs: dict[float, list[RunState]] = field(default_factory=dict)

    def next_runs(self) -> list[RunState]:
        """The runs that must finish before it can go on. Empty once the rate is settled."""
        while True:
            runs = [run for rung in self._rungs.values() for run in rung]
            if unfinished := [run for run in runs if run.summary is None]:
                return unfinished
            if not (factors := tuning.factors_to_try(self._ladder())):
                return []
            for factor in factors:
                self._rungs[factor] = [self._run(factor, seed) for seed in tuning.TUNING_SEEDS]

    def result(self) -> TunedRate:
        ladder, shared = self._ladder(), self.spec.optim.lr
        return TunedRate(
            shared_lr=shared,
            lr=shared * tuning.best_factor(ladder),
            dice={shared * factor: tuning.mean_dice(ladder[factor]) for factor in sorted(ladder)},
            runs={shared * factor: list(ladder[factor]) for factor in sorted(ladder)},
            at_limit=tuning.is_at_limit(ladder),
        )

    def _ladder(self) -> tuning.Ladder:
        return {
            factor: [(run.dice or 0.0) if run.state == "finished" else None for run in rung]
            for factor, rung in self._rungs.items()
        }

    def _run(self, factor: float, seed: int) -> RunState:
        spec = updated(
            self.planner.shortened(self.spec, tuning.TUNING_SHARE),
            seed=seed,
            optim={"lr": self.spec.optim.lr * factor},
            data={"inner_split": True},
            test=False,
            scoring={"protocols": ()},
            logger=LoggerSpec(name="none"),
            output_dir=str(self.study),
            study=TUNING_FOLDER,
            variant=f"{self.spec.variant},{RATE_FACTOR}={factor:g}",
            axes={RATE_FACTOR: factor},
        )
        run = RunState(self.planner.job(spec))
        if _has_its_score(run.job):
            run.finish()
        return run


def _has_its_score(job: Job) -> bool:
    """That is all that is wanted of it, so its other files may have been cleaned away."""
    try:
        return (
            scoring_fingerprint(job, ["val"]).items() <= job.folder.read_summary().scoring.items()
        )
    except UserError:
        return False
