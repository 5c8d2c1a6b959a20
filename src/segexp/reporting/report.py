"""Write a report: one page, and its tables and figures as files. Of one study, or of several."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as TerminalTable
from rich.text import Text

from segexp.records.answer import ANSWER_FILE, Answer
from segexp.records.folders import folder_name
from segexp.records.formats import write_record
from segexp.records.ownership import Output
from segexp.reporting.page import SavingPage
from segexp.reporting.paper.files import add_paper
from segexp.reporting.references import References
from segexp.reporting.scores import load_scores
from segexp.reporting.sections import verdicts as verdict_sections
from segexp.reporting.sections.answer import finding, joint_finding, joint_scope, scope
from segexp.reporting.sections.cardiac import add_cardiac
from segexp.reporting.sections.cases import add_cases
from segexp.reporting.sections.caveats import caveats
from segexp.reporting.sections.recipe import add_recipe
from segexp.reporting.sections.runs import add_method, add_runs, report_command
from segexp.reporting.sections.scores import add_classes, add_protocols, add_scores, featured
from segexp.reporting.sections.training import add_training
from segexp.reporting.study import load_study, study_path
from segexp.reporting.table import Table, listed
from segexp.reporting.verdicts.datasets import across_datasets
from segexp.reporting.verdicts.display import DisplayNames
from segexp.reporting.verdicts.external import with_external
from segexp.reporting.verdicts.findings import Findings, examine
from segexp.reporting.verdicts.rates import tuning_command
from segexp.specs.report import ReportSpec

PAGE = "report.html"

_TERMINAL_STYLES = {"better": "bold blue", "worse": "bold dark_orange3", "equivalent": "green"}


@dataclass(frozen=True)
class Report:
    page: Path
    answer: str
    verdicts: pd.DataFrame  # a row for each variant but the baseline; see `compare`
    warnings: list[str]
    table: Table  # the verdicts as shown, with survivors-only rows
    tuning_command: str = ""  # apart from the answer, which loggers may send, as it can hold paths


def write_report(spec: ReportSpec) -> Report:
    paths = [study_path(text) for text in spec.studies]
    studies = [load_study(path, spec.split) for path in paths]
    names = DisplayNames.read(spec.names)
    names.require_known(studies)
    findings, references = [], []
    for study in studies:
        scores = load_scores(study, spec.split)
        references.append(References(scores, spec.data_root))
        folders = spec.external_folders(scores.dataset)
        findings.append(examine(with_external(scores, folders, references[-1]), spec, names))
    if len(paths) > 1:
        return _write_joint(paths, findings, references, spec)
    folder = Path(spec.output).expanduser() if spec.output else paths[0] / "report"
    return _write_one(folder, findings[0], references[0], spec)


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if report.table.rows:
        _print_table(console, report.table)
    console.print(report.answer, style="bold")
    for command in report.tuning_command.splitlines():
        console.print(f"To tune: {command}", soft_wrap=True)
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"Report: {report.page}", soft_wrap=True)


def _write_one(
    folder: Path, findings: Findings, references: References, spec: ReportSpec
) -> Report:
    scores, variants = findings.scores, featured(findings)
    answer, command = (finding(findings), scope(findings)), tuning_command(scores)
    warnings, table = caveats(findings), verdict_sections.verdict_table(findings)
    output = _output(folder, spec)
    with output.draft() as draft:
        page = SavingPage(scores.study.name, "Study report", draft)
        if scores.study.record and scores.study.record.question:
            page.paragraph(scores.study.record.question)
        page.lead(*answer, "" if spec.anonymous else command)
        page.warnings(warnings)
        verdict_sections.add_verdicts(page, findings, table)
        verdict_sections.add_budgets(page, findings)
        verdict_sections.add_effects(page, findings)
        add_recipe(page, findings)
        add_paper(page, [findings], None if spec.anonymous else [references])
        add_scores(page, findings.all_rates)
        add_classes(page, findings, variants)
        add_protocols(page, scores)
        add_training(page, findings, variants)
        add_cardiac(page, scores, variants[0])
        if not spec.anonymous:
            add_cases(page, scores, variants)
        add_runs(page, findings.all_rates)
        add_method(page, scores, spec)
        page.write(draft / PAGE)
        write_record(
            draft / ANSWER_FILE, Answer(answer=answer[0], split=spec.split, metric=spec.metric)
        )
    warnings += _patient_files_left(folder) if spec.anonymous else []
    return Report(output.published(), " ".join(answer), findings.verdicts, warnings, table, command)


def _write_joint(
    paths: Sequence[Path],
    studies: Sequence[Findings],
    references: Sequence[References],
    spec: ReportSpec,
) -> Report:
    """Each study's own report too: inside the study, or with `output` in a folder of its name."""
    verdicts = across_datasets(studies)
    answer = joint_finding(studies, verdicts), joint_scope(studies)
    title = "+".join(path.resolve().name for path in paths)
    default = paths[0].resolve().parent / folder_name(title)
    folder = Path(spec.output).expanduser() if spec.output else default
    output = _output(folder, spec)
    output.check()
    reports = {}
    for path, findings, own in zip(paths, studies, references, strict=True):
        dataset = findings.scores.dataset
        own_folder = folder / folder_name(dataset) if spec.output else path / "report"
        reports[dataset] = _write_one(own_folder, findings, own, spec)

    warnings = [f"{name}: {text}" for name, report in reports.items() for text in report.warnings]
    commands = "\n".join(filter(None, dict.fromkeys(r.tuning_command for r in reports.values())))
    table = verdict_sections.dataset_table(verdicts, studies[0].question)
    with output.draft() as draft:
        page = SavingPage(title, "Report over several datasets", draft)
        page.lead(*answer, "" if spec.anonymous else commands)
        page.warnings(warnings)
        verdict_sections.add_datasets(page, verdicts, studies[0].question, table)
        page.section("Each dataset")
        for name, report in reports.items():
            page.paragraph(f"{name}: {report.answer}")
        add_paper(page, studies, None if spec.anonymous else references)
        if not spec.anonymous:
            page.section("Method")
            page.paragraph("Each dataset has a full report of its own. This command writes all:")
            page.code([report_command(spec)])
        page.write(draft / PAGE)
    warnings += _patient_files_left(folder) if spec.anonymous else []
    return Report(output.published(), " ".join(answer), verdicts, warnings, table, commands)


def _output(folder: Path, spec: ReportSpec) -> Output:
    return Output(folder, PAGE, is_default=spec.output is None, overwrite=spec.overwrite)


def _patient_files_left(folder: Path) -> list[str]:
    """An earlier report's files stay if they were edited, or have no receipt."""
    patterns = ("tables/hardest_cases.*", "paper/slices.*", f"earlier-*/{PAGE}")
    files = sorted(str(path) for pattern in patterns for path in folder.glob(pattern))
    return [f"Remove before publishing, as they may show patients: {listed(files)}."] * bool(files)


def _print_table(console: Console, table: Table) -> None:
    """Notes go below, to keep the table narrow."""
    headings = [heading for heading in table.headings if heading != "Note"]
    shown = TerminalTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for heading, is_text in zip(headings, table.is_text, strict=False):
        shown.add_column(heading, justify="left" if is_text else "right")
    for variant, verdict, *rest in (row[: len(headings)] for row in table.cells):
        style = _TERMINAL_STYLES.get(verdict, "")
        shown.add_row(Text(variant), Text(verdict, style), *map(Text, rest))
    # A row stays on one line however narrow the terminal, so no name is cut or split.
    shown.width = console.measure(shown, options=console.options.update_width(10_000)).maximum
    console.print(shown, crop=False)
    console.print()
    for row in table.rows:
        if row.get("Note"):
            console.print(f"{row['Variant']}: {row['Note']}.", style="dim")
