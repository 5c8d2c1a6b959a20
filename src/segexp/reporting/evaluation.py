"""The folder that `evaluate` writes."""

from pathlib import Path

from segexp.evaluation.scorecard import Scorecard, write_scorecards
from segexp.metrics.summary import dice_by
from segexp.records.formats import write_record
from segexp.records.ownership import Output
from segexp.records.predictions import Evaluation
from segexp.records.tables import write_table

SUBGROUPS = {"phase": "phase", "group": "diagnosis"}  # columns of cases.csv, in words


def write_evaluation(output: Output, card: Scorecard, evaluation: Evaluation) -> None:
    agreements = evaluation.scores[card.split].cardiac
    tables = {f"dice_by_{word}": dice_by(card.rows, column) for column, word in SUBGROUPS.items()}
    tables["agreement"] = [{"measure": name, **values} for name, values in agreements.items()]
    with output.draft() as draft:
        write_scorecards(draft, [card])
        for name, rows in tables.items():
            if rows:
                write_table(draft / f"{name}.csv", card.marked(rows))
        if agreements or card.pixel:
            _draw(draft / "figures", card)
        write_record(draft / output.main_file, evaluation)


def _draw(folder: Path, card: Scorecard) -> None:
    from segexp.reporting.plots.cardiac import bland_altman
    from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_confusion, draw_examples
    from segexp.reporting.plots.style import save_figure

    note, names = SYNTHETIC_NOTE if card.synthetic else "", list(card.classes.values())
    if rows := card.cardiac_rows():
        save_figure(bland_altman(rows, note), folder / "bland_altman", ("png",))
    if card.pixel:
        draw_confusion(folder, card.pixel.confusion, names, note)
        draw_examples(folder, card.examples, names, note)
