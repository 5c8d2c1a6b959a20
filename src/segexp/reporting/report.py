"""Write a study's report: one page, and its tables and figures as files for a paper."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as TerminalTable
from rich.text import Text

from segexp.reporting import study_tables as tables
from segexp.reporting.caveats import caveats
from segexp.reporting.page import SavingPage
from segexp.reporting.plots import study as figures
from segexp.reporting.plots.cardiac import bland_altman
from segexp.reporting.scores import Scores, load_scores
from segexp.reporting.study import Run, load_study
from segexp.reporting.table import Table
from segexp.reporting.verdicts import finding, reach_verdicts, scope, verdict_table
from segexp.specs.report import ReportSpec

_FEATURED_VARIANTS = 6  # more curves or panels than this cannot be told apart
_TERMINAL_STYLES = {"better": "bold blue", "worse": "bold dark_orange3", "equivalent": "green"}
_METHOD = (
    "Each variant is compared with the baseline on the same patients; a patient's score is the "
    "mean over classes and over that patient's scans. The standard error adds the variance over "
    "patients to the variance over seeds, and the interval is Student's. Holm's correction keeps "
    "the chance of any false winner in the study to about 5%. Intervals are not corrected."
)


@dataclass(frozen=True)
class Report:
    page: Path
    answer: str
    verdicts: pd.DataFrame  # a row for each variant but the baseline; see `compare`
    warnings: list[str]
    table: Table  # the verdicts as shown, with survivors-only rows


def write_report(spec: ReportSpec) -> Report:
    path = Path(spec.study).expanduser()
    scores = load_scores(load_study(path), spec.split)
    verdicts = reach_verdicts(scores, spec)
    answer = finding(verdicts, scores), scope(scores)
    warnings, table = caveats(scores, verdicts), verdict_table(verdicts)
    featured = _featured(scores, verdicts.baseline)

    folder = Path(spec.output).expanduser() if spec.output else path / "report"
    page = SavingPage(scores.study.name, "Study report", folder)
    if scores.study.record and scores.study.record.question:
        page.paragraph(scores.study.record.question)
    page.lead(*answer)
    page.warnings(warnings)
    page.saved_table("verdicts", table, badge_column="Verdict")
    page.saved_figure(
        "forest",
        figures.forest(verdicts),
        "Differences from the baseline, with 95% intervals. The grey band is the margin.",
    )
    _add_scores(page, scores, featured)
    _add_training(page, scores, featured)
    _add_cardiac(page, scores, featured[0])
    _add_cases(page, scores, featured, anonymous=spec.anonymous)
    _add_runs(page, scores)
    _add_method(page, scores, spec)
    page.write(folder / "report.html")
    return Report(folder / "report.html", " ".join(answer), verdicts.all_runs, warnings, table)


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if report.table.rows:
        *headings, _ = report.table.headings  # notes go below, to keep the table narrow
        shown = TerminalTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
        for heading, is_text in zip(headings, report.table.is_text, strict=False):
            shown.add_column(heading, justify="left" if is_text else "right")
        for variant, verdict, *numbers, _ in report.table.cells:
            style = _TERMINAL_STYLES.get(verdict, "")
            shown.add_row(Text(variant), Text(verdict, style), *map(Text, numbers))
        # A row stays on one line however narrow the terminal, so no name is cut or split.
        shown.width = console.measure(shown, options=console.options.update_width(10_000)).maximum
        console.print(shown, crop=False)
        console.print()
        for variant, *_, note in report.table.cells:
            if note:
                console.print(f"{variant}: {note}.", style="dim")
    console.print(report.answer, style="bold")
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"Report: {report.page}", soft_wrap=True)


def _featured(scores: Scores, baseline: str) -> list[str]:
    """The baseline first, then the other variants; of many, the best and the worst."""
    ranked = list(scores.over_seeds("dice")["mean"].sort_values(ascending=False).index)
    others = [variant for variant in ranked if variant != baseline]
    chosen = {baseline, *others[: _FEATURED_VARIANTS - 2], *others[-1:]}
    return sorted((v for v in scores.variants if v in chosen), key=lambda name: name != baseline)


def _selection(scores: Scores, featured: list[str]) -> str:
    if len(featured) == len(scores.variants):
        return ""
    return f" Named are the baseline, the best and the worst of {len(scores.variants)} variants."


def _add_scores(page: SavingPage, scores: Scores, featured: list[str]) -> None:
    spread = "Mean ± standard deviation over seeds."
    page.section("Scores")
    page.saved_table("hidy", tables.hidy_table(scores))
    page.saved_table("charmchi", tables.charmchi_table(scores))
    page.saved_figure("axes", figures.numeric_axes(scores), f"Dice along each axis. {spread}")
    page.saved_figure("grid", figures.axis_grid(scores), f"Dice over both axes. {spread}")
    page.saved_figure(
        "pretraining", figures.pretraining_length(scores), f"Dice against pretraining. {spread}"
    )
    page.section("Classes")
    page.saved_table("class_dice", tables.class_table(scores, "dice"))
    page.saved_table("class_hd95", tables.class_table(scores, "hd95_mm"))
    page.saved_figure(
        "confusion",
        figures.confusion_matrices(scores, featured),
        "Where each class's pixels went, in percent of its row, pooled over runs."
        + _selection(scores, featured),
    )
    page.section("Other protocols")
    for protocol, table in tables.protocol_tables(scores).items():
        page.saved_table(f"protocol_{protocol}", table)


def _add_training(page: SavingPage, scores: Scores, featured: list[str]) -> None:
    page.section("Training and cost")
    page.saved_figure(
        "learning_curves",
        figures.learning_curves(scores.read_all(lambda run: run.folder.history), featured),
        "Lines are medians over runs, and bands span all runs. The final scores use every case, "
        "so they differ from the curves' ends." + _selection(scores, featured),
    )
    page.saved_figure(
        "cost",
        figures.dice_against_cost(scores, featured),
        "Dice against cost. Bars are one standard deviation over seeds."
        + _selection(scores, featured),
    )


def _add_cardiac(page: SavingPage, scores: Scores, variant: str) -> None:
    page.section("Cardiac agreement")
    cardiac = scores.read_all(lambda run: run.folder.cardiac)
    cardiac = cardiac.reindex(columns=[*cardiac.columns.union(["split", "patient", "measure"])])
    cardiac = cardiac[cardiac["split"] == scores.split]
    page.saved_table("cardiac", tables.cardiac_table(scores, cardiac))
    first_run = cardiac[cardiac["variant"] == variant].sort_values(["seed", "fold"])
    points = first_run.drop_duplicates(["patient", "measure"])
    page.saved_figure(
        "bland_altman",
        None if points.empty else bland_altman(points.to_dict("records")),
        f"Bland-Altman plots for {variant}: a point per patient, from the first seed.",
    )


def _add_cases(page: SavingPage, scores: Scores, featured: list[str], *, anonymous: bool) -> None:
    page.section("Worst cases")
    hardest = None if anonymous else tables.hardest_cases_table(scores)
    page.saved_table("hardest_cases", hardest)
    if anonymous:
        return
    overlays = {}
    for variant in featured:
        if run := _median_run(scores, variant):
            caption = f"{variant}: its median run's worst validation case."
            overlays[caption] = run.folder.figures / "worst.png"
    page.gallery({caption: png for caption, png in overlays.items() if png.exists()})


def _median_run(scores: Scores, variant: str) -> Run | None:
    ranked = sorted(scores.scored(variant), key=lambda pair: pair[1].mean_dice or 0)
    return ranked[len(ranked) // 2][0] if ranked else None


def _add_runs(page: SavingPage, scores: Scores) -> None:
    page.section("Runs")
    page.saved_table("outcomes", tables.outcome_table(scores))
    page.saved_table("left_out", tables.absent_table(scores))


def _add_method(page: SavingPage, scores: Scores, spec: ReportSpec) -> None:
    page.section("Method")
    page.paragraph(_METHOD)
    for run, _ in scores.scored()[:1]:
        page.paragraph(f"Scoring: {run.summary.protocol}")
    summaries = [run.summary for run in scores.study.runs]
    hardware = "; ".join(dict.fromkeys(summary.hardware for summary in summaries))
    versions = dict.fromkeys(" ".join(pair) for s in summaries for pair in s.versions.items())
    page.paragraph(f"Run on {hardware}, with {', '.join(versions)}.")
    record = scores.study.record
    page.paragraph(
        "These commands repeat the study:"
        if record
        else "Each run's config.yaml repeats that run, and this command repeats the report:"
    )
    options = spec.model_dump(exclude_defaults=True, exclude={"output"})
    arguments = (f"{k}={str(v).lower() if v is True else v}" for k, v in options.items())
    page.code([*(record.commands if record else []), shlex.join(["segexp", "report", *arguments])])
