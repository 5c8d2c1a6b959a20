"""What a study trains next, given its results so far: tuning, then its runs, then more seeds.

Each round follows from the command and the run folders alone. So repeating the command replays the
rounds that are over, and goes on from there.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, count, islice, product

from segexp.errors import UserError
from segexp.files import file_lock
from segexp.records.damage import checkpoint_damage
from segexp.records.folders import study_folder
from segexp.records.formats import Fingerprint, StudyRecord, TunedRate, write_record
from segexp.reporting.comparability import differences
from segexp.reporting.study import STUDY_FILE, planned_study
from segexp.runs.job import Job
from segexp.specs.base import AxisValue
from segexp.specs.train import TrainSpec
from segexp.statistics.stopping import FIRST_SEEDS, MAX_SEEDS
from segexp.studies.cells import Cell, Compose, compose_cells, naming_variant, updated
from segexp.studies.grid import Grid
from segexp.studies.ledger import BUDGET_AXIS, Earlier, Slot, read_earlier, study_record
from segexp.studies.planning import Planner, reported_split
from segexp.studies.rates import RateSearch, describe_tuning, is_tuned, tuning_fold
from segexp.studies.states import RunState
from segexp.studies.twins import refuse_twins

log = logging.getLogger(__name__)


class Schedule:
    """One study folder under one command. Making it checks every variant, and writes nothing."""

    def __init__(
        self, grid: Grid, compose: Compose, planner: Planner, command: str, dataset: str = ""
    ) -> None:
        self.grid, self.command, self._compose, self._planner = grid, command, compose, planner
        self.cells = compose_cells(grid, compose)
        self.is_tuned = is_tuned(grid)
        self.budgets = sorted(set(grid.sweep.budgets))
        self.max_seeds = (grid.sweep.max_seeds or MAX_SEEDS) if grid.sweep.seed else None
        self.runs: dict[Slot, RunState] = {}  # the command's own, so far
        self._jobs: dict[tuple[Cell, Slot], Job] = {}
        self._searches: dict[Cell, RateSearch] = {}
        self._remade: dict[str, list[Cell]] = {}
        self._checked = {cell.name for cell in self.cells}

        first = self.cells[0]
        self.spec = spec = first.first_spec(grid)
        with naming_variant(first.name, len(self.cells)):
            self.dataset = dataset or planner.dataset(spec).name
        usual = f"{self.dataset}-{grid.label}"
        self.name = "-".join(filter(None, [spec.study, dataset])) if spec.study else usual
        self.path = study_folder(spec.output_dir, self.name)
        self.split = self._check()

    def rounds(self) -> Iterator[list[RunState]]:
        """Carry out each round before asking for the next. A failed run ends the study there."""
        while tuning := self.tuning_runs():
            yield tuning
            if any(run.state == "failed" for run in tuning):
                return
        slots = self._first_slots()
        while slots:
            runs = [RunState.of(self._job(cell, slot)) for cell, slot in slots]
            self.runs |= {slot: run for (_, slot), run in zip(slots, runs, strict=True)}
            kept = self.write_record()
            trained = [RunState.of(job) for job in kept.values() if _can_be_rescored(job)]
            runs += [run for run in trained if run.state == "queued"]
            yield runs
            if any(run.state == "failed" for run in runs):
                break
            slots = self._more_seeds(kept) if self.max_seeds else []
        self.write_record()  # another command may have written it meanwhile

    def preview(self) -> list[RunState]:
        """The runs that are sure to come. Until a variant is tuned, it has the shared rate here."""
        tuning = self.tuning_runs()
        jobs = (self._job(cell, slot, tuned=not tuning) for cell, slot in self._first_slots())
        return [*tuning, *map(RunState.of, jobs)]

    def tuning_runs(self) -> list[RunState]:
        cells = self.cells if self.is_tuned else []
        return [run for cell in cells for run in self._search(cell).next_runs()]

    def write_record(self) -> dict[Slot, Job]:
        """List what counts in `study.json`, and give those of its runs that are not our own."""
        with file_lock(self.path / ".lock"):
            earlier = read_earlier(self.path)
            if earlier.damage:
                log.warning("%s It is made again from the runs.", earlier.damage)
            kept, cells = self._kept(earlier)
            jobs = kept | {slot: run.job for slot, run in self.runs.items()}
            if not self._checked.issuperset(cells):
                self._checked.update(cells)
                full = [job for slot, job in jobs.items() if slot.budget == self.budgets[-1]]
                refuse_twins(full)
                reported_split(full)
            record = self._record(earlier, jobs, cells, adds=bool(kept))
            self._explain_losses(earlier, record)
            write_record(self.path / STUDY_FILE, record)
            for job in jobs.values():
                job.folder.make_newest()
        return kept

    def _check(self) -> str:
        jobs = []
        for cell in self.cells:
            with naming_variant(cell.name, len(self.cells)):
                slots = product(self._folds(cell), self._seeds(cell)[:1])
                jobs += [self._job(cell, Slot(cell.name, 1, *one), tuned=False) for one in slots]
        split = reported_split(jobs)
        is_validated = split == "val" and any(job.dataset.cases("val") for job in jobs)
        if self.max_seeds and not is_validated:
            raise UserError("seed=auto needs validation patients that all variants share.")
        refuse_twins(jobs)
        return split

    def _folds(self, cell: Cell) -> list[AxisValue]:
        return self.grid.folds or [cell.fold]

    def _seeds(self, cell: Cell, wanted: int | None = None) -> list[AxisValue]:
        """The listed ones. `seed=auto` goes on with the lowest that are not among them."""
        listed = self.grid.seeds
        if not self.max_seeds:
            return listed or [cell.seed]
        wanted = wanted or min(max(len(listed), FIRST_SEEDS), self.max_seeds)
        return list(islice(chain(listed, (seed for seed in count() if seed not in listed)), wanted))

    def _first_slots(self) -> list[tuple[Cell, Slot]]:
        """Seed by seed, so that a study cut short still has every variant."""
        slots = [
            (cell, Slot(cell.name, *repeat))
            for cell in self.cells
            for repeat in product(self.budgets, self._folds(cell), self._seeds(cell))
        ]
        return sorted(slots, key=lambda pair: pair[1].turn)

    def _more_seeds(self, kept: Mapping[Slot, Job]) -> list[tuple[Cell, Slot]]:
        from segexp.reporting.verdicts.seeds import seeds_wanted

        names = {cell.name for cell in self.cells}
        earlier = read_earlier(self.path)
        # Seeds beyond this round stay out, so that a study that was stopped decides the same.
        slots = {slot for slot in kept if slot.variant not in names} | self.runs.keys()
        runs = [run for run in earlier.record.runs if Slot.of(run) in slots]
        study = planned_study(self.path, earlier.record.model_copy(update={"runs": runs}))
        wanted = seeds_wanted(study, self.max_seeds or MAX_SEEDS)
        added = [
            (cell, Slot(cell.name, self.budgets[-1], *repeat))
            for cell in self.cells
            for repeat in product(self._folds(cell), self._seeds(cell, wanted.get(cell.name)))
        ]
        return sorted((one for one in added if one[1] not in self.runs), key=lambda p: p[1].turn)

    def _spec(self, cell: Cell, fold: AxisValue, seed: AxisValue) -> TrainSpec:
        here = self.spec.model_dump(include={"output_dir"}) | {"study": self.name}
        return cell.spec(fold, seed).model_copy(update=here)

    def _job(self, cell: Cell, slot: Slot, *, tuned: bool = True) -> Job:
        """Made once, so that no edit during the study moves a run to another folder."""
        if tuned and (cell, slot) in self._jobs:
            return self._jobs[cell, slot]
        spec = self._spec(cell, slot.fold, slot.seed)
        if tuned and self.is_tuned:
            spec = updated(spec, optim={"lr": self._rate(cell).lr})
        if slot.budget != 1:
            shortened = self._planner.shortened(spec, slot.budget)
            spec = updated(shortened, variant=slot.label, axes={BUDGET_AXIS: slot.budget})
        job = self._planner.job(spec)
        return self._jobs.setdefault((cell, slot), job) if tuned else job

    @cached_property
    def _tuning_fold(self) -> AxisValue:
        return tuning_fold(self.path, self._folds(self.cells[0]))

    def _search(self, cell: Cell) -> RateSearch:
        if cell not in self._searches:
            spec = self._spec(cell, self._tuning_fold, 0)
            self._searches[cell] = RateSearch(spec, self.path, self._planner)
        return self._searches[cell]

    def _rate(self, cell: Cell) -> TunedRate:
        if self._search(cell).next_runs():
            raise UserError("its rate has not been tuned under today's settings, data and code")
        return self._search(cell).result()

    def _kept(self, earlier: Earlier) -> tuple[dict[Slot, Job], dict[str, Cell]]:
        """Runs outside this command that it would make again, and each counted variant's cell."""
        kept: dict[Slot, Job] = {}
        cells = {cell.name: cell for cell in self.cells}
        for name in {**earlier.variants, **cells}:
            slots = [slot for slot in earlier.slots(name, self.budgets) if slot not in self.runs]
            for cell in self._candidates(name, earlier):
                found = {slot: job for slot in slots if (job := self._on_disk(cell, slot))}
                if found:
                    kept, cells[name] = kept | found, cell
                    break
        return kept, cells

    def _candidates(self, name: str, earlier: Earlier) -> list[Cell]:
        """What this command's settings make of a variant, which it may not name itself."""
        if name not in self._remade:
            cells = self._remade[name] = [cell for cell in self.cells if cell.name == name]
            lines = earlier.record.overrides.get(name, ())
            for variant in () if cells else self.grid.remakes(earlier.variants[name], lines):
                with suppress(UserError):
                    cells.append(Cell(name, variant, self._compose))
        return self._remade[name]

    def _on_disk(self, cell: Cell, slot: Slot) -> Job | None:
        with suppress(UserError):
            job = self._job(cell, slot)
            return job if job.folder.path.exists() else None
        return None

    def _record(
        self, earlier: Earlier, jobs: Mapping[Slot, Job], cells: Mapping[str, Cell], *, adds: bool
    ) -> StudyRecord:
        record = study_record(self.grid, earlier, jobs, cells, self.command, adds=adds)
        record.max_seeds = self.max_seeds or (earlier.record.max_seeds if adds else None)
        if self.is_tuned:
            record.tuning = {name: self._rate(cells[name]) for name in record.variants}
            record.tuning_protocol = describe_tuning(self._tuning_fold)
        return record

    def _explain_losses(self, earlier: Earlier, record: StudyRecord) -> None:
        """Say why finished runs that counted until now no longer do."""
        counted, causes = {run.folder for run in record.runs}, Counter[str]()
        for run in earlier.record.runs:
            summary = None if run.folder in counted else earlier.summary(run)
            if summary and run.budget in self.budgets:
                causes[self._cause(Slot.of(run), summary.fingerprint, earlier)] += 1
        for cause, runs in causes.items():
            log.warning("Earlier runs that no longer count: %d, as %s.", runs, cause.rstrip("."))

    def _cause(self, slot: Slot, then: Fingerprint | None, earlier: Earlier) -> str:
        if then is None:
            return "an earlier release of segexp trained them"
        try:
            for cell in self._candidates(slot.variant, earlier)[:1]:
                now = self._job(cell, slot).fingerprint
                return f"there is a change in {', '.join(differences(then, now)) or 'its folder'}"
        except UserError as error:
            return f"{slot.variant} cannot be made again: {error}"
        return f"{slot.variant} is not defined any more"


def _can_be_rescored(job: Job) -> bool:
    """It has been trained to the end. A command trains no run that it does not name."""
    was_scored = job.folder.summary.exists() or job.folder.cases.exists()
    return was_scored and not checkpoint_damage(job.folder.checkpoint)
