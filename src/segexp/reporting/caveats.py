"""What a reader must know before trusting a study's verdicts."""

from collections import Counter
from collections.abc import Iterator

from segexp.reporting.scores import NOT_SCORED, Scores
from segexp.reporting.study import SUPERSEDED, UNPLANNED
from segexp.reporting.table import counted
from segexp.reporting.verdicts import Verdicts

_COST_RATIO = 1.25  # beyond this, capacity or compute may explain a difference


def caveats(scores: Scores, verdicts: Verdicts) -> list[str]:
    return [*_data(scores, verdicts), *_runs(scores), *_costs(scores, verdicts.baseline)]


def _data(scores: Scores, verdicts: Verdicts) -> Iterator[str]:
    if scores.study.runs[0].summary.data.synthetic:
        yield "The data are synthetic. These results say nothing about real scans."
    if any(found.mean_hd95_mm is None for _, found in scores.scored()):
        yield "Distances are blank, because the data do not give their voxel spacing in mm."
    if verdicts.patients_left_out:
        yield (
            f"The verdicts leave out {counted(verdicts.patients_left_out, 'patient')} with "
            "nothing to segment, whose score is undefined."
        )


def _runs(scores: Scores) -> Iterator[str]:
    study, runs = scores.study, scores.runs
    if study.pending:
        states = Counter(run.state for run in study.pending)
        yield f"The study is unfinished: {_tally(states)}. Its verdicts may change."
    left_out = Counter(
        r.state for r in study.absent if r.state in (SUPERSEDED, UNPLANNED, NOT_SCORED)
    )
    if left_out:
        yield f"Left out, and listed under Runs: {_tally(left_out)}."
    if runs.groupby("variant")["fold"].agg(frozenset).nunique() > 1:
        yield (
            "Variants have runs in different folds, so their means in the tables of scores are "
            "over different patients. Compare them only by the verdicts, which use shared folds."
        )
    if failed := Counter(runs["status"][runs["status"] != "finished"]):
        yield (
            f"Of {counted(len(runs), 'run')}, "
            f"{' and '.join(f'{count} {status}' for status, count in failed.items())}. Collapsed "
            "runs enter at their real score and diverged runs at Dice 0; survivors-only rows "
            "leave both out, which flatters an unstable variant."
        )
    finished = runs[runs["status"] == "finished"]
    kinds = finished.groupby(["variant", "fold"])[["steps", "batch_size", "parameters"]].nunique()
    if mixed := list(kinds[kinds.max(axis=1) > 1].index.unique("variant")):
        yield (
            f"Runs of {', '.join(mixed)} differ in steps, batch size or parameters, so they are "
            "not repeats of one configuration."
        )


def _costs(scores: Scores, baseline: str) -> Iterator[str]:
    finished = scores.runs[scores.runs["status"] == "finished"]
    found = []
    for column, name, rows in (
        ("parameters", "parameters", scores.runs),
        ("train_flops", "training FLOPs", finished),  # failed runs stop early
    ):
        costs = rows.groupby("variant")[column].median()
        if costs.get(baseline):
            ratios = costs / costs[baseline]
            extremes = [v for v in (ratios.idxmin(), ratios.idxmax()) if _is_far(ratios[v])]
            found += [f"{v} has {ratios[v]:.3g} times the baseline's {name}" for v in extremes]
    if found:
        yield f"Variants differ in cost, which may explain a difference: {'; '.join(found)}."


def _is_far(ratio: float) -> bool:
    return not 1 / _COST_RATIO <= ratio <= _COST_RATIO


def _tally(states: Counter[str]) -> str:
    return ", ".join(f"{counted(count, 'run')} {state}" for state, count in states.items())
