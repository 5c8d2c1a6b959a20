"""What became of each run, and how to repeat the study."""

import shlex

from segexp.reporting.outcomes import FAILURES
from segexp.reporting.page import SavingPage
from segexp.reporting.scores import EXTERNAL, Scores
from segexp.reporting.study import MISSING, UNFINISHED
from segexp.reporting.table import BLANK, Table
from segexp.specs.report import ReportSpec

_METHOD = (
    "Each variant is compared with the baseline on the same patients. Its score is the mean over "
    "classes of the mean over cases, in which a false alarm counts, and each patient weighs the "
    "same. The standard error adds the variance over patients to the variance over seeds, and the "
    "interval is Student's. Holm's correction keeps the chance of any false winner in a table to "
    "about 5%. Intervals are not corrected."
)


def add_runs(page: SavingPage, scores: Scores) -> None:
    page.section("Runs")
    page.saved_table("outcomes", _outcomes(scores))
    rows = [{"Variant": r.variant, "State": r.state, "Folder": r.folder} for r in scores.absent]
    caption = "Runs that the report leaves out. A crashed run's run.log says why it stopped."
    page.saved_table("left_out", Table(caption, rows, text_columns=("State", "Folder")))


def add_method(page: SavingPage, scores: Scores, spec: ReportSpec) -> None:
    page.section("Method")
    page.paragraph(_METHOD)
    for run in scores.scored()[:1]:
        page.paragraph(f"Scoring: {run.summary.protocol}")
    summaries = [run.summary for run in scores.study.runs]
    hardware = "; ".join(dict.fromkeys(summary.hardware for summary in summaries))
    versions = dict.fromkeys(" ".join(pair) for s in summaries for pair in s.versions.items())
    page.paragraph(f"Run on {hardware}, with {', '.join(versions)}.")
    if spec.anonymous:  # commands hold paths, and patterns of patients' names
        return
    record = scores.study.record
    page.paragraph(
        "These commands repeat the study:"
        if record
        else "Each run's config.yaml repeats that run, and this command repeats the report:"
    )
    page.code([*(record.commands if record else []), report_command(spec)])


def report_command(spec: ReportSpec) -> str:
    def typed(value: object) -> object:
        if isinstance(value, tuple):
            return f"[{','.join(value)}]"
        return "true" if value is True else value

    options = spec.model_dump(exclude_defaults=True, exclude={"output", "overwrite"})
    return shlex.join(["segexp", "report", *(f"{k}={typed(v)}" for k, v in options.items())])


def _outcomes(scores: Scores) -> Table:
    pending_states = {run.state for run in scores.study.pending}
    pending = [run for run in scores.absent if run.state in pending_states]
    kinds = dict.fromkeys(["finished", *FAILURES, UNFINISHED, MISSING, *sorted(pending_states)])
    rows, records = [], []
    for variant in dict.fromkeys([*scores.variants, *(run.variant for run in pending)]):
        ended = list(scores.runs["status"][scores.runs["variant"] == variant])
        if EXTERNAL in ended:
            continue
        states = ended + [run.state for run in pending if run.variant == variant]
        counts = {kind: states.count(kind) for kind in kinds}
        rate = 1 - counts["finished"] / len(ended) if ended else None
        records.append({"variant": variant, **counts, "collapse_rate": rate})
        rows.append(
            {"Variant": variant}
            | {kind.capitalize(): str(count) for kind, count in counts.items()}
            | {"Failure rate": BLANK if rate is None else f"{rate:.0%}"}
        )
    caption = (
        "Outcomes. The failure rate is the share of ended runs that learned nothing, collapsed or "
        "diverged."
    )
    return Table(caption, rows, records)
