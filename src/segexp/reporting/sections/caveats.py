"""What a reader must know before trusting a study's verdicts."""

from collections import Counter
from collections.abc import Iterator

from segexp.reporting.outcomes import FAILURES, LEARNED_NOTHING, LEAST_DICE
from segexp.reporting.scores import Scores
from segexp.reporting.sections.answer import subjects
from segexp.reporting.table import counted, listed
from segexp.reporting.verdicts.findings import Findings

_COST_RATIO = 1.25  # beyond this, capacity or compute may explain a difference
_TREATMENTS = {
    LEARNED_NOTHING: f"A run that learned nothing has no class above Dice {LEAST_DICE}: it may "
    "need more steps.",
    "collapsed": "Collapsed runs enter at their real score.",
    "diverged": "Diverged runs enter at Dice 0.",
}


def caveats(findings: Findings) -> list[str]:
    scores = findings.scores
    return [
        *_data(scores),
        *_runs(findings.all_rates),
        *_failures(findings),
        *_recipe(findings),
        *_costs(scores, findings.question.baseline),
    ]


def _data(scores: Scores) -> Iterator[str]:
    if scores.study.runs[0].summary.data.synthetic:
        yield "The data are synthetic. These results say nothing about real scans."
    if not scores.has(scores.distance("hd95")):
        yield "Distances are blank, because the data do not give their voxel spacing in mm."


def _runs(scores: Scores) -> Iterator[str]:
    yield from scores.study.notes
    pending = Counter(run.state for run in scores.study.pending)
    if pending:
        yield f"The study is unfinished: {_tally(pending)}. Its verdicts may change."
    if left_out := Counter(run.state for run in scores.absent if run.state not in pending):
        yield f"Left out, and listed under Runs: {_tally(left_out)}."
    if scores.runs.groupby("variant")["fold"].agg(frozenset).nunique() > 1:
        yield (
            "Variants have runs in different folds, so their means in the tables of scores are "
            "over different patients. Compare them only by the verdicts, which use shared folds."
        )
    if len(machines := {run.summary.hardware for run in scores.study.runs}) > 1:
        yield (
            f"Runs were trained on different hardware ({'; '.join(sorted(machines))}), so their "
            "times cannot be compared."
        )
    finished = scores.runs[scores.runs["status"] == "finished"]
    kinds = finished.groupby(["variant", "fold"])[["steps", "batch_size", "parameters"]].nunique()
    if mixed := list(kinds[kinds.max(axis=1) > 1].index.unique("variant")):
        yield (
            f"Runs of {', '.join(mixed)} differ in steps, batch size or parameters, so they are "
            "not repeats of one configuration."
        )


def _failures(findings: Findings) -> Iterator[str]:
    statuses = findings.scores.trained["status"]
    if failed := Counter(statuses[statuses.isin(FAILURES)]):
        counts = listed(f"{count} {status}" for status, count in failed.items())
        sentences = [
            f"Of {counted(len(statuses), 'run')}, {counts}.",
            *map(_TREATMENTS.get, failed),
        ]
        if any(row["runs"] == "survivors" for row in findings.rows):
            sentences.append("Survivors-only rows leave them out, and flatter an unstable variant.")
        yield " ".join(map(str, sentences))


def _recipe(findings: Findings) -> Iterator[str]:
    record = findings.scores.study.record
    limited = [name for name, ladder in findings.ladders.items() if ladder.best_is_at_an_edge]
    for name, run in findings.recipe.runs.items():
        tuned = record.tuning.get(run.summary.variant) if record else None
        if tuned and tuned.at_limit:
            limited.append(name)
    if limited:
        yield (
            f"The best rate of {subjects(limited)} is the highest or lowest that was tried, so "
            "another may be better."
        )
    if changes := findings.changes_without_postprocessing:
        yield f"Without post-processing, {'; '.join(changes)}."
    yield from findings.recipe.unused_options()


def _costs(scores: Scores, baseline: str) -> Iterator[str]:
    finished = scores.runs[scores.runs["status"] == "finished"]
    found = []
    for column, name, rows in (
        ("parameters", "parameters", scores.trained),
        ("train_flops", "training FLOPs", finished),  # failed runs stop early
    ):
        costs = rows.groupby("variant")[column].median()
        if costs.get(baseline):
            ratios = costs / costs[baseline]
            extremes = [v for v in (ratios.idxmin(), ratios.idxmax()) if _is_far(ratios[v])]
            found += [f"{v} has {ratios[v]:.3g} times the baseline's {name}" for v in extremes]
    if found:
        warning = f"Variants differ in cost, which may explain a difference: {'; '.join(found)}."
        yield warning + " trainer.max_pflop gives all equal arithmetic." * ("FLOPs" in found[-1])


def _is_far(ratio: float) -> bool:
    return not 1 / _COST_RATIO <= ratio <= _COST_RATIO


def _tally(states: Counter[str]) -> str:
    return ", ".join(f"{counted(count, 'run')} {state}" for state, count in states.items())
