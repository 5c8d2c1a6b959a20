"""Checking every run of a study before the first starts, and writing down what it will hold."""

from collections.abc import Sequence
from contextlib import suppress

from filelock import FileLock

from segexp.data.dataset import Dataset, open_dataset
from segexp.errors import UserError
from segexp.files import read_yaml
from segexp.records.folders import RunFolder
from segexp.records.formats import PlannedRun, StudyRecord, read_record, write_record
from segexp.runs.job import Job, prepare
from segexp.specs.train import TrainSpec
from segexp.studies.cells import naming_variant
from segexp.studies.grid import Grid
from segexp.studies.twins import refuse_twins


class Planner:
    """Opens each dataset once, and checks a variant once for all its seeds."""

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}
        self._checked: set[str] = set()

    def job(self, spec: TrainSpec) -> Job:
        data, unseeded = spec.data.model_dump_json(), spec.model_dump_json(exclude={"seed"})
        if data not in self._datasets:
            self._datasets[data] = open_dataset(spec.data)
        if unseeded not in self._checked:
            prepare(spec, self._datasets[data])
            self._checked.add(unseeded)
        job = Job(spec, self._datasets[data])
        assert job.folder  # settled now, whatever is edited while the job waits
        del vars(job)["pretrained"]  # or a study would hold a copy of the weights for each run
        return job

    def jobs(self, specs: Sequence[TrainSpec]) -> list[Job]:
        jobs, variants = [], len({spec.variant for spec in specs})
        for spec in specs:
            with naming_variant(str(spec.variant), variants):
                jobs.append(self.job(spec))
        refuse_twins(jobs)
        return jobs


def record_study(grid: Grid, jobs: Sequence[Job], planner: Planner, command: str) -> None:
    """Add these runs to `study.json`."""
    path = jobs[0].folder.study / "study.json"
    try:
        lock = FileLock(path.with_name(".lock")).acquire()
    except OSError as error:
        raise UserError(f"Cannot write to {path.parent}: {error.strerror}.") from error
    with lock:
        blank = StudyRecord(commands=[], baseline="", variants={}, runs=[])
        earlier = read_record(path, StudyRecord) if path.exists() else blank
        kept = _still_comparable(earlier.runs, jobs, planner)
        if {job.variant for job in kept} - {job.variant for job in jobs}:
            refuse_twins([*kept, *jobs])
        axes = {job.variant: job.spec.axes for job in (*kept, *jobs)}
        variants = {name: axes[name] for name in (*earlier.variants, *axes) if name in axes}
        baselines = (grid.baseline, earlier.baseline, jobs[0].variant)
        stated = grid.sweep.model_dump(include={"question", "margin"}, exclude_unset=True)
        record = StudyRecord(
            **(earlier.model_dump(include={"question", "margin"}) | stated),
            commands=list(dict.fromkeys([*(earlier.commands if kept else []), command])),
            baseline=next(name for name in baselines if name in variants),
            variants=variants,
            runs=[_planned(job) for job in (*kept, *jobs)],
        )
        write_record(path, record)


def _still_comparable(
    earlier: Sequence[PlannedRun], jobs: Sequence[Job], planner: Planner
) -> list[Job]:
    """Earlier runs outside this command that today's settings, data and code would make again."""
    now = {(job.variant, job.spec.data.fold, job.spec.seed) for job in jobs}
    specs = {job.variant: job.spec for job in jobs}
    study = jobs[0].folder.study

    def remade(run: PlannedRun) -> Job | None:
        folder = RunFolder(study / run.folder)
        with suppress(UserError):
            spec = specs.get(run.variant) or TrainSpec.parse(read_yaml(folder.config))
            here = jobs[0].spec.model_dump(include={"output_dir", "study", "reuse_across_code"})
            data = spec.data.model_copy(update={"fold": run.fold})
            job = planner.job(spec.model_copy(update={"seed": run.seed, "data": data, **here}))
            return job if job.folder == folder else None
        return None

    planned = {_planned(job).folder for job in jobs}
    outcomes = [(run, remade(run)) for run in earlier if run.folder not in planned]
    # If a variant's settings have changed, those that this command leaves out are stale too.
    changed = any(job is None for run, job in outcomes if run.variant in specs)
    return [
        job
        for run, job in outcomes
        if job and job.folder.path.exists() and (run.variant, run.fold, run.seed) not in now
        if run.variant in specs or not changed
    ]


def _planned(job: Job) -> PlannedRun:
    folder = job.folder.path.relative_to(job.folder.study).as_posix()
    return PlannedRun(
        variant=job.variant, fold=job.spec.data.fold, seed=job.spec.seed, folder=folder
    )
