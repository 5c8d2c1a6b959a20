"""The folder that `evaluate` writes."""

from pathlib import Path

from segexp.evaluation.scorecard import Scorecard, write_scorecards
from segexp.metrics.summary import dice_by
from segexp.records.formats import write_record
from segexp.records.predictions import Evaluation
from segexp.records.tables import write_table

SUBGROUPS = {"phase": "phase", "group": "diagnosis"}  # columns of cases.csv, in words

_FIGURES = ("bland_altman", "confusion", "best", "median", "worst")


def write_evaluation(folder: Path, card: Scorecard, evaluation: Evaluation) -> None:
    """Files of an earlier evaluation that this one has no use for are removed."""
    write_scorecards(folder, [card])
    agreements = evaluation.scores[card.split].cardiac
    tables = {f"dice_by_{word}": dice_by(card.rows, column) for column, word in SUBGROUPS.items()}
    tables["agreement"] = [{"measure": name, **values} for name, values in agreements.items()]
    for name, rows in tables.items():
        if rows:
            write_table(folder / f"{name}.csv", card.marked(rows))
        else:
            (folder / f"{name}.csv").unlink(missing_ok=True)
    for name in _FIGURES:
        (folder / "figures" / f"{name}.png").unlink(missing_ok=True)
    if agreements or card.pixel:
        _draw(folder / "figures", card)
    write_record(folder / "summary.json", evaluation)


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
