"""The recipe that the verdicts hold for."""

from segexp.reporting.page import SavingPage
from segexp.reporting.scores import DICE
from segexp.reporting.table import Table, number
from segexp.reporting.verdicts.findings import Findings


def add_recipe(page: SavingPage, findings: Findings) -> None:
    recipe = findings.recipe
    rows = [{"Part": topic, "Setting": recipe.stated(topic)} for topic in recipe.topics]
    rows.append({"Part": "Budget", "Setting": recipe.budget})
    caption = "The recipe. The verdicts hold for these settings, and may not hold for others."
    page.section("Recipe")
    page.saved_table("recipe", Table(caption, rows, text_columns=("Setting",)))
    page.saved_table("rates", _best_rates(findings) or _tuned_rates(findings))
    page.saved_table("without_postprocessing", _without_postprocessing(findings), "Verdict")
    is_unknown = findings.unfiltered is None and recipe.stated("Post-processing") != "none"
    if is_unknown and not findings.verdicts.empty:
        page.paragraph("These runs have no scores without post-processing, to compare with.")


def _tuned_rates(findings: Findings) -> Table | None:
    record = findings.scores.study.record
    if not (record and record.tuning):
        return None
    runs = findings.recipe.runs.items()
    tuning = {name: record.tuning.get(run.summary.variant) for name, run in runs}
    tuned = {name: rate for name, rate in tuning.items() if rate}
    tried = sorted({lr for rate in tuned.values() for lr in rate.dice})
    rows = [
        {"Variant": name, "Shared rate": f"{rate.shared_lr:.3g}", "Its rate": f"{rate.lr:.3g}"}
        | {f"Dice at {lr:.3g}": number(rate.dice.get(lr), 3) for lr in tried}
        for name, rate in tuned.items()
    ]
    return Table(f"Tuned learning rates. {record.tuning_protocol}", rows)


def _best_rates(findings: Findings) -> Table | None:
    if not findings.ladders:
        return None
    scores, names = findings.all_rates, findings.names
    dice = scores.over_seeds(DICE)["mean"]
    rows = []
    for name, ladder in findings.ladders.items():
        row = {"Variant": name, "Best": f"{ladder.rates[ladder.best]:g}"}
        for variant, rate in ladder.rates.items():
            shown = names.variant(variant, scores.study.variants[variant])
            row[f"Dice at {rate:g}"] = number(dice.get(shown), 3)
        rows.append(row)
    caption = (
        "Best against best. Each variant is compared at its best value of the rate's axis. That is "
        f"chosen on the same scores, so p is multiplied by {findings.question.tries}."
    )
    return Table(caption, rows)


def _without_postprocessing(findings: Findings) -> Table | None:
    if findings.unfiltered is None:
        return None
    question, records = findings.question, findings.unfiltered.to_dict("records")
    rows = [
        {
            "Variant": row["variant"],
            "Verdict": row["verdict"],
            "Difference": question.amount(row["difference"], signed=True),
            "95% interval": question.interval(row),
            "With post-processing": verdict,
        }
        for row, verdict in zip(records, findings.verdicts["verdict"], strict=True)
    ]
    changes = "; ".join(findings.changes_without_postprocessing) or "no verdict changes"
    caption = f"Without post-processing. With every predicted component kept, {changes}."
    return Table(caption, rows, records, ("Verdict", "With post-processing"))
