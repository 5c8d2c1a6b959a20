"""Main effects and interactions, where a study's axes are crossed."""

import pandas as pd

from segexp.reporting.scores import EXTERNAL, Scores
from segexp.reporting.verdicts.baseline import Question, idle_pairs
from segexp.reporting.verdicts.display import DisplayNames
from segexp.statistics.contrasts import ScoreArray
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

    array = ScoreArray(scores.by_patient(question.metric).values())
    main = {
        (names.choice(*choice), "main effect"): array.contrast(*zip(*pairs, strict=True))
        for choice, pairs in design.main_effects()
    }
    interactions = {
        (
            f"{names.choice(*first)} \N{MULTIPLICATION SIGN} {names.choice(*second)}",
            "interaction",
        ): (array.interaction(with_second, without))
        for first, second, with_second, without in design.interactions()
    }
    frame = question.judge(main | interactions)
    effect, kind = zip(*frame.pop("variant"), strict=True)
    frame.insert(0, "effect", effect)
    frame.insert(1, "kind", kind)
    crossing = frame["kind"] == "interaction"
    frame.loc[crossing, "verdict"] = frame["verdict"][crossing].replace(_INTERACTION_VERDICTS)
    return frame[frame["difference"].notna()].drop(columns=["mean", "baseline_mean"])
