"""A study's scores on one split, as frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from segexp.errors import UserError
from segexp.records.folders import RunFolder
from segexp.records.tables import read_table
from segexp.reporting.outcomes import outcome
from segexp.reporting.study import AbsentRun, Run, Study
from segexp.specs.base import AxisValue
from segexp.statistics.patients import PatientScores

RUN_KEYS = ["variant", "fold", "seed"]
SPLIT_NAMES = {"val": "validation", "test": "test"}
NOT_SCORED = "not scored on this split"
EXTERNAL = "external"  # the status of another tool's label maps


@dataclass(frozen=True)
class Metric:
    column: str
    name: str
    distance_unit: str = ""

    @property
    def is_distance(self) -> bool:
        return bool(self.distance_unit)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.distance_unit})" if self.is_distance else self.name

    @property
    def unit(self) -> str:
        """The words that follow an amount."""
        return f"{self.distance_unit} {self.name}".strip()

    @property
    def decimals(self) -> int:
        return 2 if self.is_distance else 3


METRICS = {
    metric.column: metric
    for metric in (
        Metric("dice", "Dice"),
        Metric("iou", "IoU"),
        Metric("nsd", "surface Dice"),
        *(Metric(f"hd_{unit}", "Hausdorff", unit) for unit in ("mm", "px")),
        *(Metric(f"hd95_{unit}", "HD95", unit) for unit in ("mm", "px")),
        *(Metric(f"assd_{unit}", "ASSD", unit) for unit in ("mm", "px")),
    )
}
DICE = METRICS["dice"]


@dataclass(frozen=True)
class Scores:
    """Variants go by the names in these fields, which may not be those in the runs' records."""

    study: Study
    split: str
    dataset: str
    classes: dict[str, str]  # to the names shown
    variants: dict[str, dict[str, AxisValue]]  # with or without runs, to their axis values
    runs: pd.DataFrame  # a row per run, with its `Run` under `run` unless it is external
    cases: pd.DataFrame  # a row per run, case and class; diverged runs have none
    absent: list[AbsentRun]
    budget: float = 1.0
    shorter: dict[float, Scores] = field(default_factory=dict)  # by share of the full budget

    @property
    def present(self) -> list[str]:
        """The variants with runs, in the order listed."""
        names = set(self.runs["variant"])
        return [name for name in self.variants if name in names]

    @property
    def trained(self) -> pd.DataFrame:
        """The rows of `runs` that are segexp's own."""
        return self.runs[self.runs["status"] != EXTERNAL]

    @property
    def axes(self) -> list[str]:
        """The axes along which the trained variants differ."""
        external = self.having(EXTERNAL)
        settings = [axes for name, axes in self.variants.items() if name not in external]
        names = dict.fromkeys(name for axes in settings for name in axes)
        return [name for name in names if len({axes.get(name) for axes in settings}) > 1]

    def having(self, *statuses: str) -> set[str]:
        """The variants of which some run has one of these statuses."""
        return set(self.runs["variant"][self.runs["status"].isin(statuses)])

    def scored(self, variant: str | None = None) -> list[Run]:
        """The trained runs that did not diverge, of one variant or of all."""
        runs = self.trained[self.trained["status"] != "diverged"]
        return list(runs["run"] if variant is None else runs["run"][runs["variant"] == variant])

    def has(self, metric: Metric) -> bool:
        """Whether every case that has a Dice has this too."""
        return bool(self.cases[metric.column][self.cases["dice"].notna()].notna().all())

    def distance(self, name: str) -> Metric:
        """`hd`, `hd95` or `assd`: in pixels for pictures, and otherwise in millimetres."""
        return METRICS[f"{name}_px" if self.cases["hd95_px"].notna().any() else f"{name}_mm"]

    def run_means(self, metric: Metric, class_name: str | None = None) -> pd.Series:
        """For each row of `runs`, the mean over classes of the mean over cases."""
        by_class = self._class_means[metric.column].unstack("class")
        by_class = by_class.reindex(columns=[class_name] if class_name else list(self.classes))
        means = by_class.mean(axis=1).where(by_class.notna().any(axis=1) & self.has(metric))
        means = self.runs.join(means.rename("mean"), on=RUN_KEYS)["mean"].astype(float)
        return means if metric.is_distance else means.mask(self.runs["status"] == "diverged", 0)

    def over_seeds(self, values: pd.Series | Metric | str) -> pd.DataFrame:
        """Each variant's `mean` and `sd` of a metric, or of a column of `runs`.

        Folds weigh alike, and their differences stay out of the spread even if runs are missing.
        """
        if isinstance(values, Metric):
            values = self.run_means(values)
        elif isinstance(values, str):
            values = self.runs[values]
        values = values.reindex(self.runs.index).astype(float)
        variant, fold, seed = (self.runs[key] for key in RUN_KEYS)
        folds = values.groupby([variant, fold])
        deviations = (values - folds.transform("mean")).where(folds.transform("count") > 1)
        mean = folds.mean().groupby("variant").mean()
        sd = deviations.groupby([variant, seed]).mean().groupby("variant").std()
        return pd.DataFrame({"mean": mean, "sd": sd}).reindex(self.present)

    def by_patient(self, metric: Metric) -> PatientScores:
        """A diverged run scores 0. It has no distances, and so its variant has none."""
        cases = self.cases[[*RUN_KEYS, "patient", "class", metric.column]]
        if metric.is_distance:
            cases = cases[~cases["variant"].isin(self.having("diverged"))]
            return PatientScores(cases, metric.column, perfect=0)
        zeros = [
            (row.variant, row.fold, row.seed, patient, name, 0.0)
            for row in self.runs[self.runs["status"] == "diverged"].itertuples()
            for patient in row.run.summary.data.patients[self.split]
            for name in self.classes
        ]
        if zeros:
            cases = pd.concat([cases, pd.DataFrame(zeros, columns=cases.columns)])
        return PatientScores(cases, metric.column, perfect=1)

    def read_all(self, file: Callable[[RunFolder], Path]) -> pd.DataFrame:
        """Stack one CSV file from each run that has it."""
        return _stack(self.trained, file)

    def rescored(self, protocol: str) -> Self | None:
        """With the cases under another protocol. None unless every scored run has them."""
        name = f"cases-{protocol}.csv"
        if not self.scored() or not all((r.folder.path / name).exists() for r in self.scored()):
            return None
        cases = _read_cases(self.trained, self.split, lambda folder: folder.path / name)
        external = self.cases[self.cases["variant"].isin(self.having(EXTERNAL))]
        return replace(self, cases=pd.concat([cases, external]))

    def with_runs(self, kept: pd.Series) -> Self:
        """Only the rows of `runs` where `kept` is true."""
        runs = self.runs[kept]
        return replace(self, runs=runs, cases=self.cases.merge(runs[RUN_KEYS], on=RUN_KEYS))

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Only these variants, under their new names."""

        def selected(frame: pd.DataFrame) -> pd.DataFrame:
            frame = frame[frame["variant"].isin(names)]
            return frame.assign(variant=frame["variant"].map(names))

        return replace(
            self,
            variants={
                new: self.variants[old] for old, new in names.items() if old in self.variants
            },
            runs=selected(self.runs),
            cases=selected(self.cases),
            absent=[
                replace(run, variant=names.get(run.variant, run.variant)) for run in self.absent
            ],
            shorter={share: scores.renamed(names) for share, scores in self.shorter.items()},
        )

    @cached_property
    def _class_means(self) -> pd.DataFrame:
        return self.cases.groupby([*RUN_KEYS, "class"])[list(METRICS)].mean()


def load_scores(study: Study, split: str) -> Scores:
    """At the largest budget that has runs."""
    runs, absent = [], list(study.absent)
    for run in study.runs:
        summary, path = run.summary, run.folder.path
        diverged = summary.status == "diverged" and summary.data.patients.get(split)
        if diverged or split in summary.scores:
            runs.append(run)
        else:
            absent.append(AbsentRun(summary.variant, NOT_SCORED, f"{path.parent.name}/{path.name}"))
    if len(runs) < len(study.runs) and not any(split in run.summary.scores for run in runs):
        fix = "Repeat the command with test=true" if split == "test" else "Try split=test"
        raise UserError(f"No run of '{study.name}' has {SPLIT_NAMES[split]} scores. {fix}.")

    def at(budget: float) -> Scores:
        frame = pd.DataFrame(_run_row(run, split) for run in runs if run.summary.budget == budget)
        cases = _read_cases(frame, split, lambda folder: folder.cases)
        classes = {name: name for name in study.classes}
        dataset = runs[0].summary.data.name
        return Scores(study, split, dataset, classes, study.variants, frame, cases, absent, budget)

    *shorter, full = sorted({run.summary.budget for run in runs})
    return replace(at(full), shorter={budget: at(budget) for budget in shorter})


def case_frame(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns of `Scores.cases`, with those that the rows lack left blank."""
    columns = [*RUN_KEYS, "split", "case", "patient", "class", *METRICS]
    texts = dict.fromkeys(["variant", "fold", "split", "case", "patient", "class"], str)
    return rows.reindex(columns=columns).astype(
        texts | {"seed": int} | dict.fromkeys(METRICS, float)
    )


def _read_cases(runs: pd.DataFrame, split: str, file: Callable[[RunFolder], Path]) -> pd.DataFrame:
    cases = case_frame(_stack(runs[runs["status"] != "diverged"], file))
    return cases[cases["split"] == split]


def _stack(runs: pd.DataFrame, file: Callable[[RunFolder], Path]) -> pd.DataFrame:
    paths = {(row.variant, row.fold, row.seed): file(row.run.folder) for row in runs.itertuples()}
    tables = {key: read_table(path) for key, path in paths.items() if path.exists()}
    if not tables:
        return pd.DataFrame(columns=RUN_KEYS)
    return pd.concat(tables, names=RUN_KEYS).reset_index(RUN_KEYS).reset_index(drop=True)


def _run_row(run: Run, split: str) -> dict[str, Any]:
    summary = run.summary
    pixel = summary.scores[split].pixel if split in summary.scores else None
    pretraining = summary.pretraining
    return {
        "variant": summary.variant,
        "fold": str(summary.fold),
        "seed": summary.seed,
        "run": run,
        "status": outcome(summary),
        "accuracy": pixel and pixel.accuracy,
        "auc": pixel and pixel.auc,
        "average_precision": pixel and pixel.average_precision,
        "trainable_parameters": summary.parameters.trainable,
        "frozen_parameters": summary.parameters.frozen,
        "parameters": summary.parameters.trainable + summary.parameters.frozen,
        "steps": summary.steps,
        "batch_size": summary.batch_size,
        "train_flops": summary.train_flops,
        "train_seconds": summary.train_seconds,
        "train_ms_per_step": 1000 * summary.train_seconds / max(summary.steps, 1),
        "predict_ms_per_slice": summary.predict_ms_per_slice,
        "pretraining_epoch": pretraining and pretraining.epoch,
        "pretraining_images_seen": pretraining and pretraining.images_seen,
        "pretraining_top1": pretraining and pretraining.top1,
    }
