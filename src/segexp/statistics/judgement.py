"""From a family of estimates to its verdicts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segexp.statistics.estimates import ALPHA, Estimate, Floats

NO_VERDICT = "no verdict"


@dataclass(frozen=True)
class Judgement:
    """Each array has a last axis of comparisons. The p-values are corrected by Holm's method."""

    p: Floats
    p_equivalent: Floats
    verdict: NDArray[np.str_]


def judge(
    found: Estimate,
    margin: float,
    *,
    higher_is_better: bool = True,
    tries: int = 1,
    doubt: Floats | float = 0,
) -> Judgement:
    """Give verdicts on a family of comparisons, which lie along the last axis.

    Where each side is the best of several `tries` on the same scores, p is multiplied by them.
    A difference counts only as far as it exceeds its `doubt`.
    """
    size = np.abs(found.difference)
    p = holm(tries * found.p_beyond(size - doubt))
    # Two one-sided tests at ALPHA / 2, so that `equivalent` puts the interval inside the margin.
    p_equivalent = holm(tries * found.p_beyond(margin - size))
    improves = (found.difference > 0) == higher_is_better
    verdict = np.select(
        [np.isnan(p), p_equivalent < ALPHA, (p < ALPHA) & improves, p < ALPHA],
        [NO_VERDICT, "equivalent", "better", "worse"],
        "inconclusive",
    )
    return Judgement(p, p_equivalent, verdict)


def holm(p: Floats) -> Floats:
    """Holm's adjusted p-values along the last axis. NaN stays NaN, and counts as a comparison."""
    order = np.argsort(p, axis=-1)
    steps = np.take_along_axis(p, order, axis=-1) * np.arange(p.shape[-1], 0, -1)
    adjusted = np.minimum(np.maximum.accumulate(steps, axis=-1), 1)
    return np.take_along_axis(adjusted, np.argsort(order, axis=-1), axis=-1)
