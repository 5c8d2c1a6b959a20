"""Write an analysis: one page, with its tables and figures as files."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from segexp.analysis.disagreement import Disagreement, compare_runs
from segexp.analysis.findings import Findings, choose_view, examine, same_view
from segexp.analysis.page import charts, mosaics, tables, wording
from segexp.analysis.subject import open_subject
from segexp.analysis.suggestion import confirming_sweep
from segexp.files import write_text
from segexp.models.anatomy import Layer
from segexp.records.formats import write_record
from segexp.records.ownership import Output
from segexp.records.tables import read_table, write_table
from segexp.reporting.page import SavingPage
from segexp.reporting.plots.colours import PALETTE
from segexp.reporting.plots.overlays import overlay, save_image, sheet
from segexp.specs.analyze import AnalyzeSpec

log = logging.getLogger(__name__)

_CASES_SHOWN = 8


def write_analysis(spec: AnalyzeSpec) -> tuple[Path, list[str]]:
    """Returns the page, and its main findings."""
    first = open_subject(spec.run, spec.data_root, spec.accelerator)
    view = choose_view(first, spec)
    views, folder = [(first, view, "")], first.folder.path / "analysis"
    if spec.other:
        second = open_subject(spec.other, spec.data_root, spec.accelerator)
        views = [(first, view, "A"), (second, same_view(view, first, second), "B")]
        folder /= f"versus-{second.summary.key}"
    folder = Path(spec.output).expanduser() if spec.output else folder
    output = Output(folder, "analysis.html", is_default=not spec.output, overwrite=spec.overwrite)
    output.check(["options.json", "confirm.yaml", "confirm-a.yaml", "confirm-b.yaml"])

    runs = [examine(subject, seen, spec, letter) for subject, seen, letter in views]
    with output.draft() as draft:
        write_record(draft / "options.json", spec)
        page = SavingPage(" against ".join(run.subject.title for run in runs), "Analysis", draft)
        page.warnings([*wording.caveats(runs), *wording.not_applicable(runs)])
        found = []
        if spec.other:
            log.info("Comparing the predictions ...")
            found.append(_add_disagreement(page, compare_runs(first, second)))
            page.section("What could be cut")
        for run in runs:
            found += _add_suggestion(page, run, spec, folder)
        if learning := [run for run in runs if run.gradients.flows]:
            _add_levels(page, learning, spec)
            _add_gradients(page, learning)
        if filtering := [run for run in runs if run.features]:
            _add_filters(page, filtering)
            _add_features(page, filtering)
        page.write(draft / output.main_file)
    return output.published(), found + list(wording.not_applicable(runs))


def _add_suggestion(page: SavingPage, run: Findings, spec: AnalyzeSpec, folder: Path) -> list[str]:
    subject, advice = run.subject, run.heading(wording.advice(run))
    page.lead(advice, wording.scope(run))
    caption = run.heading(wording.CANDIDATES.format(margin=spec.margin))
    page.saved_table(run.file_name("candidates"), tables.table(caption, tables.candidates(run)))
    if not run.suggestion.to_try:
        return [advice]
    name = f"{run.file_name('confirm')}.yaml"
    write_text(page.folder / name, confirming_sweep(subject, run.suggestion, spec.margin))
    command = shlex.join(["segexp", "train", "-m", f"sweeps={folder.absolute() / name}"])
    page.paragraph(wording.confirmation(run))
    page.code([command])
    return [advice, f"To confirm: {command}"]


def _add_disagreement(page: SavingPage, found: Disagreement | None) -> str:
    page.section("Where the runs differ")
    if found is None:
        page.paragraph(wording.NOTHING_SHARED)
        return wording.NOTHING_SHARED
    page.lead(finding := wording.difference(found), wording.difference_scope(found))
    page.saved_figure("disagreement", charts.disagreement(found), wording.DISAGREEMENT)
    for name, caption in wording.GROUPS.items():
        rows = found.by_case() if name == "case" else found.by(name)
        table = tables.table(caption, rows.to_dict("records"), _CASES_SHOWN)
        page.saved_table(f"disagreement_by_{name}", table)
    write_table(page.folder / "tables" / "slices.csv", found.slices.to_dict("records"))
    for name, exhibits in (("differences", found.differences), ("failures", found.failures)):
        if exhibits:
            title, caption = wording.GALLERIES[name]
            page.image(_saved(page, name, mosaics.gallery(exhibits, title, found.classes)), caption)
    return finding


def _add_levels(page: SavingPage, runs: Sequence[Findings], spec: AnalyzeSpec) -> None:
    page.section("Levels")
    page.paragraph(wording.LEVELS.format(margin=spec.margin))
    for run in runs:
        caption = run.heading(wording.LEVEL_TABLE if run.ablation.levels else wording.UNCUT_LEVELS)
        table = tables.table(caption, tables.levels(run))
        page.saved_table(run.file_name("levels"), table)
    page.saved_figure("levels", charts.levels(runs), "Gradient flow by level.")


def _add_gradients(page: SavingPage, runs: Sequence[Findings]) -> None:
    page.section("Gradient flow")
    page.paragraph(wording.GRADIENTS)
    page.saved_figure("first_and_bottom", charts.first_and_bottom(runs), wording.FIRST_AND_BOTTOM)
    page.saved_figure("histograms", charts.histograms(runs), wording.HISTOGRAMS)
    for run in runs:
        if (recorded := run.subject.folder.gradients).exists():
            figure = charts.recorded_levels(read_table(recorded))
            page.saved_figure(run.file_name("recorded"), figure, run.heading(wording.RECORDED))
        table = tables.table(run.heading("Gradients by layer."), tables.gradients(run))
        page.saved_table(run.file_name("gradients"), table)
        write_table(_csv(page, run, "histograms"), tables.histograms(run))


def _add_filters(page: SavingPage, runs: Sequence[Findings]) -> None:
    page.section("Filters")
    page.paragraph(wording.FILTERS)
    for run, colour in zip(runs, PALETTE, strict=False):
        figure, layers = charts.uniformity(run, colour), list(run.features)
        page.saved_figure(run.file_name("uniformity"), figure, run.heading(wording.UNIFORMITY))
        table = tables.table(run.heading(wording.FILTER_TABLE), list(tables.filters(run)))
        page.saved_table(run.file_name("filters"), table)
        sheets = {
            "first_layer": (mosaics.kernel_sheet(layers[0]), wording.FIRST_LAYER),
            "responses": (mosaics.response_sheet(layers), wording.RESPONSES),
        }
        for name, (image, caption) in sheets.items():
            page.image(_saved(page, run.file_name(name), image), run.heading(caption))
        write_table(_csv(page, run, "responses"), tables.responses(run))


def _add_features(page: SavingPage, runs: Sequence[Findings]) -> None:
    page.section("Feature maps and spectra")
    page.paragraph(wording.FEATURES)
    first, view = runs[0], runs[0].view
    image, truth = view.scan.image.array[0, view.index], view.scan.truth[view.index]
    segmenter = first.subject.segmenter
    pred = segmenter.predict_volume(view.scan.image)[view.index]
    labels = {"image": 0 * truth, "reference": truth, first.heading("prediction"): pred}
    tiles = [(caption, overlay(image, one)) for caption, one in labels.items()]
    title = f"{view.case.name}, slice {view.index}"
    page.image(
        _saved(page, "slice", sheet([tiles], title, segmenter.plan.class_names)), f"{title}."
    )

    def panel(run: Findings, layer: Layer) -> tuple[str, Path]:
        name = run.file_name(f"features/{layer.label}")
        caption = run.heading(f"{layer.label}, {layer.side} level {layer.level}")
        return caption, _saved(page, name, mosaics.feature_sheet(run.features[layer]))

    placed = [_by_place(run) for run in runs]
    shared = [place for place in placed[0] if all(place in own for own in placed)]
    pairs = list(zip(runs, placed, strict=True))
    page.gallery(dict(panel(run, own[place]) for place in shared for run, own in pairs))
    for run, own in pairs:
        if alone := [layer for place, layer in own.items() if place not in shared]:
            page.paragraph(f"Layers that only run {run.letter} has:")
            page.gallery(dict(panel(run, layer) for layer in alone))


def _by_place(run: Findings) -> dict[tuple[str, int, int], Layer]:
    """Labels cannot pair the decoders of networks that differ in depth."""
    seen: Counter[tuple[str, int]] = Counter()
    placed: dict[tuple[str, int, int], Layer] = {}
    for layer in run.features:
        seen[layer.side, layer.level] += 1
        placed[layer.side, layer.level, seen[layer.side, layer.level]] = layer
    return placed


def _saved(page: SavingPage, name: str, image: Image.Image) -> Path:
    save_image(image, path := page.folder / "figures" / f"{name}.png")
    return path


def _csv(page: SavingPage, run: Findings, name: str) -> Path:
    return page.folder / "tables" / f"{run.file_name(name)}.csv"
