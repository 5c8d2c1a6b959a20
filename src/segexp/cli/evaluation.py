"""`evaluate`: a run or a folder of label maps in, a folder of scores out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from segexp.cli.display import console, print_scores
from segexp.errors import Problems, UserError
from segexp.evaluation.label_maps import score_label_maps
from segexp.evaluation.references import parse_classes
from segexp.evaluation.scorecard import Scorecard
from segexp.files import digest
from segexp.inference.listing import home_of, pair_by_name
from segexp.metrics.summary import dice_by
from segexp.records.folders import RunFolder, folder_name
from segexp.records.formats import read_record
from segexp.records.ownership import Output
from segexp.records.predictions import PREDICTION_FILE, Evaluation, SegmenterRecord
from segexp.reporting.evaluation import SUBGROUPS, write_evaluation
from segexp.specs.inference import EvaluateSpec

log = logging.getLogger(__name__)

_AGREEMENT = {"bias": "Bias", "low": "Low", "high": "High", "mae": "MAE", "correlation": "r"}


@dataclass(frozen=True)
class _Scored:
    card: Scorecard
    output: Output
    reference: str
    segmenter: SegmenterRecord | None
    cases_seen_in_training: int | None = None


def evaluate(spec: EvaluateSpec, data_overrides: Sequence[str]) -> None:
    scored = _score_run(spec, data_overrides) if spec.run else _score_label_maps(spec)
    card = scored.card
    evaluation = Evaluation(
        segmenter=scored.segmenter,
        reference=scored.reference,
        synthetic=card.synthetic,
        cases=card.case_count,
        cases_seen_in_training=scored.cases_seen_in_training,
        protocols=card.protocol_words(),
        scores={card.split: card.scores()},
    )
    write_evaluation(scored.output, card, evaluation)
    _print(card, evaluation)
    print(f"Scores: {scored.output.folder}")


def _score_label_maps(spec: EvaluateSpec) -> _Scored:
    pred, truth = (Path(str(text)).expanduser() for text in (spec.pred, spec.truth))
    home = home_of(pred)
    output = _checked_output(spec, home / "evaluation")
    classes = parse_classes(spec.classes)
    problems: list[str] = []
    pairs = pair_by_name(pred, truth, spec.subset, problems)
    if problems or not pairs:
        raise Problems(problems or [f"No file in {pred} has a reference in {truth}."])
    record = home / PREDICTION_FILE
    segmenter = read_record(record, SegmenterRecord) if record.is_file() else None
    protocols = spec.protocol or ()
    card = score_label_maps(pairs, classes, segmenter, protocols, spec.by_index, spec.ignore_label)
    reference = truth if truth.is_file() else home_of(truth)
    return _Scored(card, output, reference.resolve().name, segmenter)


def _score_run(spec: EvaluateSpec, data_overrides: Sequence[str]) -> _Scored:
    changes = _data_changes(data_overrides) if data_overrides else {}
    from segexp.evaluation.other_data import cases_seen_in_training, open_for_scoring
    from segexp.evaluation.scoring import score_split
    from segexp.inference.loading import load_run

    segmenter = load_run(
        *spec.run,
        largest_component=spec.largest_component,
        flips=spec.flips,
        accelerator=spec.accelerator,
        check_intensities=spec.check_intensities,
    )
    split = spec.split or ("all" if "name" in changes else "val")
    name = f"{changes.get('name', segmenter.spec.data.name)}-{split}"
    # So that evaluations that differ do not replace each other.
    options = spec.changed() - {"run", "split", "accelerator", "overwrite", "check_intensities"}
    if changes or len(segmenter.members) > 1 or options:
        name += "-" + digest(changes, segmenter.record(), spec.classes, spec.protocol)[:8]
    source = segmenter.members[0].folder  # a run's folder, or a checkpoint
    home = (
        source.with_name(f"{source.stem}-evaluations")
        if source.is_file()
        else source / "evaluations"
    )
    output = _checked_output(spec, home / folder_name(name))

    run, classes = RunFolder(source), parse_classes(spec.classes)
    recorded = run.read_summary().data if run.summary.exists() else None
    dataset = open_for_scoring(segmenter.spec.data, changes, split, classes, recorded)
    seen = cases_seen_in_training(segmenter, dataset, split)
    protocols = segmenter.scoring.protocols if spec.protocol is None else spec.protocol
    card = score_split(
        segmenter, dataset, split, protocols, check_intensities=spec.check_intensities
    )
    reference = dataset.plan.dataset + (f", split {dataset.split.name}" if split != "all" else "")
    return _Scored(card, output, reference, segmenter.record(), len(seen))


def _data_changes(overrides: Sequence[str]) -> dict[str, Any]:
    """The fields of `DataSpec` that these overrides set, read as `train` reads them."""
    from segexp.cli.compose import configure

    keys = {override.partition("=")[0] for override in overrides}
    fields = {key.split(".")[1] for key in keys - {"data"}}
    if "data" in keys:
        fields |= {"name", "root"}
    return configure(*overrides).data.model_dump(include=fields)


def _checked_output(spec: EvaluateSpec, default: Path) -> Output:
    folder = Path(spec.output).expanduser() if spec.output else default
    if RunFolder(folder).checkpoint.exists():
        raise UserError(f"{folder} is a run, whose own record stays. Choose another output.")
    output = Output(folder, "summary.json", is_default=not spec.output, overwrite=spec.overwrite)
    tables = ["cases.csv", *(f"cases-{name}.csv" for name in spec.protocol or ())]
    figures = [f"figures/{name}.png" for name in ("confusion", "best", "median", "worst")]
    output.check(tables + figures if spec.run else tables)
    return output


def _print(card: Scorecard, evaluation: Evaluation) -> None:
    terminal, scores = console(), evaluation.scores[card.split]
    print_scores(f"{evaluation.reference}: {card.split} cases ({evaluation.cases})", scores)
    dice: dict[str, dict[str, float | None]] = {}
    for column in SUBGROUPS:
        for row in dice_by(card.rows, column):
            dice.setdefault(row[column], {})[row["class"]] = row["dice"]
    if dice:
        terminal.print(_table("Dice by", {name: name for name in card.names}, dice, 4))
    if scores.cardiac:
        terminal.print(_table("Agreement", _AGREEMENT, scores.cardiac, 2))
        terminal.print("Bias is prediction minus reference; low and high are its 95% limits.")
    for name, words in evaluation.protocols.items():
        terminal.print(f"Protocol {name}: {words}")
    if seen := evaluation.cases_seen_in_training:
        log.warning("%d of these cases were trained on, so this is no held-out score.", seen)
    if evaluation.synthetic:
        terminal.print("Trained or scored on synthetic data: this says nothing about real use.")


def _table(
    corner: str,
    headings: Mapping[str, str],
    rows: Mapping[str, Mapping[str, float | None]],
    decimals: int,
) -> Table:
    table = Table(corner, box=box.SIMPLE_HEAD)
    for heading in headings.values():
        table.add_column(heading, justify="right")
    for name, values in rows.items():
        cells = ("" if values[key] is None else f"{values[key]:.{decimals}f}" for key in headings)
        table.add_row(name, *cells)
    return table
