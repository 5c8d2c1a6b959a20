"""From specs to jobs, and refusing before the first run what could not be reported after it."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from segexp.data.dataset import Dataset, open_dataset
from segexp.errors import UserError
from segexp.reporting.comparability import reference_fault
from segexp.runs.job import Job, prepare
from segexp.specs.train import TrainSpec
from segexp.studies.cells import Compose, compose_cells, updated
from segexp.studies.grid import Grid

_CHOOSE_THE_DATA = {"data", "data.name", "data.root"}
_LENGTHS = {"max_steps", "max_epochs", "max_pflop"}
_UNCHECKED: dict[str, Any] = {
    **dict.fromkeys(("seed", "variant", "axes"), True),
    "optim": {"lr"},
    "trainer": _LENGTHS,
}


class Planner:
    """Opens each dataset once, and checks a variant once for all its seeds, rates and budgets."""

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}
        self._checked: set[str] = set()

    def dataset(self, spec: TrainSpec) -> Dataset:
        key = spec.data.model_dump_json()
        if key not in self._datasets:
            self._datasets[key] = open_dataset(spec.data)
        return self._datasets[key]

    def job(self, spec: TrainSpec) -> Job:
        kind = spec.model_dump_json(exclude=_UNCHECKED)
        if kind not in self._checked:
            prepare(spec, self.dataset(spec))
            self._checked.add(kind)
        job = Job(spec, self.dataset(spec))
        assert job.folder  # settled now, whatever is edited while the job waits
        del vars(job)["pretrained"]  # or a study would hold a copy of the weights for each run
        return job

    def shortened(self, spec: TrainSpec, share: float) -> TrainSpec:
        """With this share of the steps, however its budget was stated."""
        steps = math.ceil(round(share * self.job(spec).steps, 6))
        return updated(spec, trainer=dict.fromkeys(_LENGTHS) | {"max_steps": steps})


def by_dataset(grid: Grid, compose: Compose, planner: Planner) -> dict[str, Grid]:
    """An axis of datasets makes a study of each, here by its name. Without one, the name is empty.

    Two forms of the same scans, with the same labels, are variants like any others.
    """
    for axis, points in grid.axes.items():
        if not all(_CHOOSE_THE_DATA & point.overrides.keys() for point in points):
            continue
        grids = [grid.at(axis, point) for point in points]
        specs = [compose_cells(one, compose)[0].first_spec(one) for one in grids]
        records = [planner.dataset(spec).record() for spec in specs]
        differ = any(reference_fault(records[0], r, s) for r in records for s in ("val", "test"))
        is_narrowed = len(points) == 1 and len(grid.axes) > 1
        if differ or is_narrowed:
            names = [record.name for record in records]
            if axis not in _CHOOSE_THE_DATA or len(set(names)) < len(names):
                names = [str(point.axes[axis]) for point in points]
            return dict(zip(names, grids, strict=True))
    return {"": grid}


def reported_split(jobs: Sequence[Job]) -> str:
    """`val`, or else `test`. Variants that neither could compare are refused."""
    distinct = list({(job.variant, job.spec.data.fold): job for job in jobs}.values())
    faults = {split: _report_fault(distinct, split) for split in ("val", "test")}
    if faults["val"] and not faults["test"]:
        return "test"
    if faults["val"] and len({job.variant for job in jobs}) > 1:
        raise UserError(
            f"This study could not be reported, so nothing was trained. {faults['val']}"
        )
    return "val"


def _report_fault(jobs: Sequence[Job], split: str) -> str | None:
    if any(job.dataset.split.name == "overfit" for job in jobs):
        return "data.split=overfit scores on the training cases. Debug with single runs."
    jobs = [job for job in jobs if job.dataset.cases(split) and (split == "val" or job.spec.test)]
    if not jobs:
        return "No patients are held out to score on. Give a data.fold, or add test=true."
    by_dataset = {id(job.dataset): (job, job.dataset.record()) for job in reversed(jobs)}
    for (one, first), (other, second) in combinations(reversed(by_dataset.values()), 2):
        same_fold = one.spec.data.fold == other.spec.data.fold
        if fault := reference_fault(first, second, split if same_fold else None):
            return (
                f"'{one.variant}' and '{other.variant}' would be scored with {fault}. Run each in "
                "a study of its own."
            )
    return None
