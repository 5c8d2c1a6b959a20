"""`segexp.compare`: verdicts on any tool's scores."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from segexp.errors import UserError, unknown_name
from segexp.statistics.contrasts import ScoreArray, judge_contrasts


def compare(
    frame: pd.DataFrame,
    baseline: Hashable,
    *,
    higher_is_better: bool = True,
    margin: float = 0.01,
) -> pd.DataFrame:
    """Compare each variant with the baseline, and return a row for each.

    `frame` has the columns `variant`, `seed`, `patient`, `value` and optionally `fold`. Several
    rows for one patient in one run, such as two scans, are averaged. Differences are the variant's
    value minus the baseline's, and those within `margin` count as equivalent.
    """
    if not 0 <= margin < np.inf:
        raise UserError(f"margin={margin} must be zero or more, in the units of the values.")
    frame = _checked(frame)
    variants = list(frame["variant"].unique())
    if baseline not in variants:
        raise unknown_name("baseline", str(baseline), map(str, variants))
    if len(variants) == 1:
        raise UserError(f"There is no variant to compare with '{baseline}'.")

    scores = ScoreArray(frame)
    contrasts = {name: scores.contrast([name], [baseline]) for name in variants if name != baseline}
    for name, contrast in contrasts.items():
        if not contrast.folds:
            raise UserError(
                f"'{name}' and the baseline have no fold in common, so they were scored on "
                "different patients. Run both on the same folds."
            )
    return judge_contrasts(contrasts, margin, higher_is_better=higher_is_better)


def _checked(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each run and patient."""
    needed = ["variant", "seed", "patient", "value"]
    if missing := [column for column in needed if column not in frame]:
        raise UserError(f"The frame has no '{missing[0]}' column. It needs {', '.join(needed)}.")
    frame = frame.assign(fold=frame.get("fold", 0))[[*needed, "fold"]].reset_index(drop=True)
    frame["value"] = pd.to_numeric(frame["value"], errors="coerce").astype(float)
    unusable = frame.isna().any(axis=1) | np.isinf(frame["value"])
    if unusable.any():
        raise UserError(
            f"A row is blank or not a finite number: {frame[unusable].iloc[0].to_dict()}. Dropping "
            "it could hide a failure, so give it a score, or drop that patient from every run."
        )
    frame = frame.astype({"seed": str, "patient": str, "fold": str})
    _require_same_patients(frame)
    keys = ["variant", "seed", "fold", "patient"]
    return frame.groupby(keys, sort=False, observed=True)["value"].mean().reset_index()


def _require_same_patients(frame: pd.DataFrame) -> None:
    for _, fold in frame.groupby("fold"):
        everyone = set(fold["patient"])
        counts = fold.groupby(["variant", "seed"], observed=True)["patient"].nunique()
        if counts.min() < len(everyone):
            variant, seed = counts.idxmin()
            scored = fold["patient"][(fold["variant"] == variant) & (fold["seed"] == seed)]
            raise UserError(
                f"Runs were scored on different patients: '{variant}' with seed {seed} lacks "
                f"{min(everyone - set(scored))}. Score all runs of a fold on the same patients."
            )
