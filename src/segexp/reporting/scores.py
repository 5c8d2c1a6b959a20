"""A study's scores on one split, as frames. Runs that are not comparable are refused."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from segexp.errors import UserError
from segexp.records.formats import SplitScores, Summary
from segexp.records.tables import read_table
from segexp.reporting.study import AbsentRun, Run, Study

RUN_KEYS = ["variant", "fold", "seed"]
SPLIT_NAMES = {"val": "validation", "test": "test"}
NOT_SCORED = "not scored on this split"


@dataclass(frozen=True)
class Metric:
    column: str
    name: str
    is_distance: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} (mm)" if self.is_distance else self.name

    @property
    def unit(self) -> str:
        """The words that follow an amount."""
        return f"mm {self.name}" if self.is_distance else self.name

    @property
    def decimals(self) -> int:
        return 2 if self.is_distance else 3


METRICS = {
    metric.column: metric
    for metric in (
        Metric("dice", "Dice"),
        Metric("iou", "IoU"),
        Metric("nsd", "surface Dice"),
        Metric("hd_mm", "Hausdorff", is_distance=True),
        Metric("hd95_mm", "HD95", is_distance=True),
        Metric("assd_mm", "ASSD", is_distance=True),
    )
}


@dataclass(frozen=True)
class Scores:
    study: Study  # only the runs that this split scores
    split: str
    runs: pd.DataFrame  # a row per run, in the study's order
    cases: pd.DataFrame  # a row per run, case and class; diverged runs have none

    @property
    def variants(self) -> list[str]:
        """Those with runs, in the order listed."""
        present = set(self.runs["variant"])
        return [name for name in self.study.variants if name in present]

    def scored(self, variant: str | None = None) -> list[tuple[Run, SplitScores]]:
        """The runs that did not diverge, of one variant or of all."""
        return [
            (run, run.summary.scores[self.split])
            for run in self.study.runs
            if self.split in run.summary.scores and variant in (None, run.summary.variant)
        ]

    def over_seeds(self, value: Callable[[Summary], float | None] | str) -> pd.DataFrame:
        """Each variant's `mean` and `sd` of a column of `runs`, or of a function of a summary.

        Folds weigh alike, and their differences stay out of the spread even if runs are missing.
        """
        if isinstance(value, str):
            values = self.runs[value].astype(float)
        else:
            values = pd.Series([value(run.summary) for run in self.study.runs], dtype=float)
        variant, fold, seed = (self.runs[key] for key in RUN_KEYS)
        folds = values.groupby([variant, fold])
        deviations = (values - folds.transform("mean")).where(folds.transform("count") > 1)
        mean = folds.mean().groupby("variant").mean()
        sd = deviations.groupby([variant, seed]).mean().groupby("variant").std()
        return pd.DataFrame({"mean": mean, "sd": sd}).reindex(self.variants)

    def read_all(self, file: Callable[[Run], Path]) -> pd.DataFrame:
        """Stack one CSV file from each run that has it."""
        return _stack([(run, file(run)) for run in self.study.runs if file(run).exists()])


def load_scores(study: Study, split: str) -> Scores:
    runs, absent = [], list(study.absent)
    for run in study.runs:
        summary, path = run.summary, run.folder.path
        if summary.data.split == "overfit":
            raise UserError(
                f"{path} has data.split=overfit, so it was scored on its training cases. Such runs "
                "cannot be compared; move it out of the study."
            )
        diverged = summary.status == "diverged" and summary.data.patients.get(split)
        if diverged or split in summary.scores:
            runs.append(run)
        else:
            absent.append(AbsentRun(summary.variant, NOT_SCORED, f"{path.parent.name}/{path.name}"))
    scored = [run for run in runs if split in run.summary.scores]
    if not runs or (not scored and len(runs) < len(study.runs)):
        fix = "Repeat the command with test=true" if split == "test" else "Try split=test"
        raise UserError(f"No run of '{study.name}' has {SPLIT_NAMES[split]} scores. {fix}.")
    _require_comparable(runs, scored, split)

    cases = _stack([(run, run.folder.cases) for run in scored])
    cases = cases[cases["split"] == split] if scored else cases
    frame = pd.DataFrame([_run_row(run.summary, split) for run in runs])
    return Scores(replace(study, runs=runs, absent=absent), split, frame, cases)


def _require_comparable(runs: list[Run], scored: list[Run], split: str) -> None:
    _require_alike(runs, "different classes", lambda summary: tuple(summary.data.classes))
    _require_alike(runs, "different datasets", lambda summary: summary.data.synthetic)
    _require_alike(scored, "different protocols", lambda summary: summary.protocol)
    for fold in {run.summary.fold for run in scored}:
        _require_alike(
            [run for run in scored if run.summary.fold == fold],
            "different patients or labels",
            lambda summary: summary.data.truth_digests.get(split),
        )


def _require_alike(runs: list[Run], fault: str, feature: Callable[[Summary], Hashable]) -> None:
    for run in runs:
        if feature(run.summary) != feature(runs[0].summary):
            raise UserError(
                f"{runs[0].folder.path} and {run.folder.path} were scored with {fault}, so they "
                "cannot be compared. Give each kind of run its own study=NAME."
            )


def _stack(files: list[tuple[Run, Path]]) -> pd.DataFrame:
    if not files:
        return pd.DataFrame(columns=RUN_KEYS)
    keys = [tuple(_keys(run.summary).values()) for run, _ in files]
    stacked = pd.concat([read_table(path) for _, path in files], keys=keys, names=RUN_KEYS)
    return stacked.reset_index(RUN_KEYS).reset_index(drop=True)


def _keys(summary: Summary) -> dict[str, Any]:
    return {"variant": summary.variant, "fold": str(summary.fold), "seed": summary.seed}


def _run_row(summary: Summary, split: str) -> dict[str, Any]:
    scores = summary.scores.get(split) or SplitScores(mean_dice=0, mean_iou=0, mean_nsd=0)
    pixel = scores.pixel
    pretraining = summary.pretraining
    return {
        **_keys(summary),
        "status": summary.status,
        **{column: getattr(scores, f"mean_{column}") for column in METRICS},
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
