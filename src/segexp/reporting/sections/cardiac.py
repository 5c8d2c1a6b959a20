"""How well volumes, ejection fractions and mass agree with the reference's."""

import pandas as pd

from segexp.metrics.cardiac import agreement
from segexp.reporting.page import SavingPage
from segexp.reporting.plots.cardiac import bland_altman
from segexp.reporting.scores import Scores
from segexp.reporting.table import Table, number

_HEADINGS = {
    "lv_ef_percent": "LV EF (%)",
    "rv_ef_percent": "RV EF (%)",
    "lv_edv_ml": "LV EDV (mL)",
    "rv_edv_ml": "RV EDV (mL)",
    "myo_mass_g": "Myocardial mass (g)",
}


def add_cardiac(page: SavingPage, scores: Scores, variant: str) -> None:
    cardiac = scores.read_all(lambda folder: folder.cardiac)
    if cardiac.empty:
        return
    cardiac = cardiac[cardiac["split"] == scores.split]
    page.section("Cardiac agreement")
    page.saved_table("cardiac", _agreement_table(scores, cardiac))
    first_run = cardiac[cardiac["variant"] == variant].sort_values(["seed", "fold"])
    points = first_run.drop_duplicates(["patient", "measure"])
    page.saved_figure(
        "bland_altman",
        None if points.empty else bland_altman(points.to_dict("records")),
        f"Bland-Altman plots for {variant}: a point per patient, from the first seed.",
    )


def _agreement_table(scores: Scores, cardiac: pd.DataFrame) -> Table:
    rows, records = [], []
    for variant in scores.present:
        found = agreement(cardiac[cardiac["variant"] == variant].to_dict("records"))
        records += [{"variant": variant, "measure": name} | found[name] for name in found]
        cells = {
            heading: f"{number(found[name]['bias'], 1, signed=True)} "
            f"({number(found[name]['low'], 1)}, {number(found[name]['high'], 1)})"
            for name, heading in _HEADINGS.items()
            if name in found
        }
        if cells:
            rows.append({"Variant": variant} | cells)
    caption = (
        "Prediction minus reference. The bias, and its 95% limits of agreement, pooled over runs. "
        "The CSV file has every measure."
    )
    return Table(caption, rows, records)
