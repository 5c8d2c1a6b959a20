"""How many seeds `seed=auto` gives each variant."""

from segexp.reporting.scores import load_scores
from segexp.reporting.study import Study
from segexp.reporting.verdicts.baseline import idle_pairs
from segexp.reporting.verdicts.findings import examine
from segexp.specs.report import ReportSpec
from segexp.statistics.stopping import MAX_SEEDS, needs_more_seeds, next_count


def seeds_wanted(study: Study, max_seeds: int = MAX_SEEDS) -> dict[str, int]:
    """The number of seeds that each variant should have, given its runs at the full budget.

    Train those, and ask again until no number grows.
    """
    splits = {split for run in study.runs for split in run.summary.scores}
    scores = load_scores(study, "test" if splits == {"test"} else "val")
    wanted = {name: int(n) for name, n in scores.runs.groupby("variant")["seed"].nunique().items()}

    findings = examine(scores, ReportSpec(study=study.name))
    compared, question = findings.scores, findings.question
    contrasts = question.contrasts(compared, compared.by_patient(question.metric).values())
    contrasts = {name: contrast for name, contrast in contrasts.items() if contrast.folds}
    tests, idle = len(contrasts) * question.tries, idle_pairs(compared, question.baseline)
    for name, contrast in contrasts.items():
        can_be_judged = name not in idle and contrast.patients > 1
        if can_be_judged and needs_more_seeds(contrast.estimate, question.margin, tests):
            count = next_count(min(contrast.seeds, contrast.baseline_seeds), max_seeds)
            for side in (name, question.baseline):
                variant = findings.ladders[side].best if findings.ladders else side
                wanted[variant] = max(wanted[variant], count)
    return wanted
