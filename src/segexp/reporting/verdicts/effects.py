"""Main effects and interactions, where a study's axes are crossed."""

from dataclasses import replace

import pandas as pd

from segexp.reporting.scores import DICE, EXTERNAL, Scores
from segexp.reporting.verdicts.baseline import WINS, Question, idle_pairs
from segexp.reporting.verdicts.display import DisplayNames
from segexp.reporting.verdicts.rates import with_doubt, within_doubt
from segexp.statistics.contrasts import Contrast, ScoreArray
from segexp.statistics.designs import Factorial

_INTERACTION_VERDICTS = {"better": "interacts", "worse": "interacts", "equivalent": "additive"}


def effects(scores: Scores, question: Question, names: DisplayNames) -> pd.DataFrame:
    """A row for each `effect`, with its `kind`. All are one family; empty unless crossed."""
    external = scores.having(EXTERNAL)
    variants = {name: axes for name, axes in scores.variants.items() if name not in external}
    if question.baseline in external or idle_pairs(scores, question.baseline) == variants.keys():
        return pd.DataFrame()
    design = Factorial(variants, question.baseline)
    if not design.is_crossed:
        return pd.DataFrame()

    contrasts = _contrasts(design, scores, question, names)
    frame = question.judge(contrasts).drop(columns=["variant", "mean", "baseline_mean"])
    frame.insert(0, "effect", [effect for effect, _ in contrasts])
    frame.insert(1, "kind", [kind for _, kind in contrasts])
    if question.tunings:
        withheld = frame["verdict"].isin(WINS) & within_doubt(
            _contrasts(design, scores, replace(question, metric=DICE), names)
        )
        frame.loc[withheld, "verdict"] = "inconclusive"
    crossing = frame["kind"] == "interaction"
    frame.loc[crossing, "verdict"] = frame["verdict"][crossing].replace(_INTERACTION_VERDICTS)
    return frame[frame["difference"].notna()]


def _contrasts(
    design: Factorial, scores: Scores, question: Question, names: DisplayNames
) -> dict[tuple[str, str], Contrast]:
    array = ScoreArray(scores.by_patient(question.metric).values())
    tuned = question.tunings if question.metric == DICE else {}
    contrasts = {}
    for choice, pairs in design.main_effects():
        effect = array.contrast(*zip(*pairs, strict=True))
        contrasts[names.choice(*choice), "main effect"] = with_doubt(effect, tuned, pairs)
    for first, second, with_second, without in design.interactions():
        name = f"{names.choice(*first)} \N{MULTIPLICATION SIGN} {names.choice(*second)}"
        effect = array.interaction(with_second, without)
        contrasts[name, "interaction"] = with_doubt(effect, tuned, with_second, without)
    return contrasts
