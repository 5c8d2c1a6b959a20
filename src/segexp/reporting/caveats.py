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
        yield (
            f"The study is unfinished: {_tally(states)}. Each comparison uses the folds that both "
            "sides have, and its verdict may change."
        )
    left_out = Counter(
        r.state for r in study.absent if r.state in (SUPERSEDED, UNPLANNED, NOT_SCORED)
    )
    if left_out:
        yield f"Left out, and listed under Runs: {_tally(left_out)}."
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
    for column, name, rows in (
        ("parameters", "parameters", scores.runs),
        ("train_flops", "training FLOPs", finished),  # failed runs stop early
    ):
        costs = rows.groupby("variant")[column].median()
        if not costs.get(baseline):
            continue
        ratios = costs / costs[baseline]
        far = ratios[(ratios > _COST_RATIO) | (ratios < 1 / _COST_RATIO)].sort_values()
        if not far.empty:
            extremes = dict.fromkeys([far.index[0], far.index[-1]])
            listed = " and ".join(f"{variant} has {far[variant]:.3g}" for variant in extremes)
            among = f" (the extremes of {len(far)} variants)" if len(far) > len(extremes) else ""
            yield (
                f"Variants differ in {name}: {listed} times the baseline's{among}. A difference "
                "may come from that, and not from the design."
            )


def _tally(states: Counter[str]) -> str:
    return ", ".join(f"{counted(count, 'run')} {state}" for state, count in states.items())
