"""A paragraph of methods, from the runs' records."""

from collections.abc import Sequence

from segexp.reporting.outcomes import FAILURES
from segexp.reporting.scores import EXTERNAL, SPLIT_NAMES
from segexp.reporting.table import counted, listed, quoted, span
from segexp.reporting.verdicts.datasets import RULE
from segexp.reporting.verdicts.findings import Findings
from segexp.reporting.verdicts.rates import is_untuned
from segexp.specs.naming import variant_name
from segexp.statistics.stopping import OVERWHELMING_P

_RECIPE = {
    "Input": "the input was {}",
    "Network": "the network was {}",
    "Loss": "the loss was {}",
    "Optimiser": "the optimiser was {}",
    "Callbacks": "training used {}",
    "Augmentation": "augmentation was {}",
    "Prediction": "predictions were {}",
    "Options that do not apply": "the options that did not apply were {}",
}


def methods(studies: Sequence[Findings]) -> str:
    """What holds for every dataset is said once."""
    clauses = {one.scores.dataset: _clauses(one) for one in studies}
    sentences = [_opening(studies)]
    for topic in dict.fromkeys(topic for own in clauses.values() for topic in own):
        texts = {dataset: own[topic] for dataset, own in clauses.items() if own.get(topic)}
        if len(texts) == len(studies) and len(set(texts.values())) == 1:
            text = next(iter(texts.values()))
            sentences.append(f"{text[0].upper()}{text[1:]}.")
        else:
            sentences += [f"On {dataset}, {text}." for dataset, text in texts.items()]
    return " ".join([*sentences, *[RULE] * (len(studies) > 1)])


def _opening(studies: Sequence[Findings]) -> str:
    baseline = studies[0].question.baseline
    others = dict.fromkeys(name for one in studies for name in one.verdicts["variant"])
    datasets = listed(
        f"{'synthetic ' * one.scores.study.runs[0].summary.data.synthetic}{one.scores.dataset} "
        f"({', '.join(one.scores.classes.values())})"
        for one in studies
    )
    runs = [run for one in studies for run in one.scores.study.runs]
    versions = listed(dict.fromkeys(run.summary.versions["segexp"] for run in runs))
    what = f"compared {listed(map(quoted, others))} with the baseline," if others else "trained"
    return (
        f"We {what} {quoted(baseline)}{',' * bool(others)} on {datasets}, using segexp {versions}."
    )


def _clauses(findings: Findings) -> dict[str, str]:
    """By topic: a sentence without its capital and its full stop, or nothing."""
    scores, recipe = findings.scores, findings.recipe
    stated = {topic: recipe.stated(topic) for topic in _RECIPE}
    protocol = next((run.summary.protocol for run in scores.scored()), "")
    external = sorted(scores.having(EXTERNAL))
    failed = scores.trained["status"][scores.trained["status"].isin(FAILURES)].value_counts()
    failures = listed(f"{count} {status}" for status, count in failed.items())
    return {
        "names": _definitions(findings),
        "training": f"{_split(findings)}; {_training(findings)}",
        **{topic: text and _RECIPE[topic].format(text) for topic, text in stated.items()},
        "rate": _rate(findings),
        "postprocessing": _postprocessing(findings),
        "scoring": protocol
        and f"the final weights were scored {protocol[0].lower()}{protocol[1:-1]}",
        "failures": failures
        and f"of {counted(len(scores.trained), 'run')}, {failures}; they count at their real "
        "score, or at Dice 0 if they diverged",
        "external": f"the label maps of {listed(external)} came from outside, and were scored by "
        "the same rules; with one run, their interval leaves out training noise" * bool(external),
        "statistics": _statistics(findings),
    }


def _definitions(findings: Findings) -> str:
    """What display names stand for."""
    variants = findings.scores.study.variants
    choices = [variant_name({k: v}) for axes in variants.values() for k, v in axes.items()]
    names = findings.names.names
    named = [name for name in dict.fromkeys([*variants, *choices]) if name in names]
    meanings = listed(f"{quoted(names[name])} is {name}" for name in named)
    return meanings and f"in segexp's terms, {meanings}"


def _split(findings: Findings) -> str:
    scores = findings.scores
    records = [run.summary.data for run in scores.trained["run"]]
    training, scored = (
        span([len(data.patients.get(side, ())) for data in records], "patient")
        for side in ("train", scores.split)
    )
    folds = scores.trained["fold"].nunique()
    where = f"in each of {folds} folds, " * (folds > 1)
    return (
        f"{where}we trained on {training} and scored {scored.replace('patient', 'other')}"
        f" ({SPLIT_NAMES[scores.split]} set)"
    )


def _training(findings: Findings) -> str:
    scores, record = findings.scores, findings.scores.study.record
    seeds = span(scores.trained.groupby("variant")["seed"].nunique(), "seed")
    text = f"each variant was trained with {seeds} for {findings.recipe.budget}"
    if scores.shorter:
        text += f", and also for {listed(f'{share:.0%}' for share in scores.shorter)} of the budget"
    if record and record.max_seeds:
        text += (
            f"; seeds were added, up to {record.max_seeds}, until an interval was within half the "
            f"margin, a corrected p was below {OVERWHELMING_P}, or more seeds would have helped "
            "little"
        )
    return text


def _rate(findings: Findings) -> str:
    record, rates = findings.scores.study.record, findings.recipe.stated("Learning rate")
    if not rates:
        return ""
    if findings.ladders:
        tries = findings.question.tries
        return (
            f"each variant took the best of {tries} peak learning rates ({rates}), and p-values "
            f"were multiplied by {tries}"
        )
    if record and record.tuning:
        return (
            "the peak learning rate was tuned for each variant in separate short runs, scored on "
            f"training patients, and was {rates}"
        )
    untuned = ", and was not tuned for each variant" * is_untuned(findings.scores)
    return f"the peak learning rate was {rates}{untuned}"


def _postprocessing(findings: Findings) -> str:
    rule = findings.recipe.stated("Post-processing").rstrip(".")
    if rule in ("", "none"):
        return rule and "predictions were not post-processed"
    text = f"post-processing was to {rule[0].lower()}{rule[1:]}"
    if findings.unfiltered is None or findings.verdicts.empty:
        return text
    changes = listed(findings.changes_without_postprocessing) or "no verdict changes"
    return f"{text}; without it, {changes}"


def _statistics(findings: Findings) -> str:
    question = findings.question
    if findings.verdicts["low"].isna().all():
        return ""
    return (
        f"differences in mean {question.metric.name} are paired by patient, and their 95% "
        "intervals add the variance over seeds to that over patients; tests of difference, and of "
        f"equivalence within {question.margin:g} {question.metric.unit}, were corrected by Holm's "
        "method"
    )
