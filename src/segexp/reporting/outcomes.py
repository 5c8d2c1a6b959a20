"""How a run ended, as its reader should hear it."""

from segexp.records.formats import SplitScores, Summary

LEARNED_NOTHING = "learned nothing"
FAILURES = (LEARNED_NOTHING, "collapsed", "diverged")
LEAST_DICE = 0.05  # marking a whole scan as foreground scores about this much


def learned_nothing(summary: Summary) -> bool:
    """It trained to the end, and reaches `LEAST_DICE` on no class of any split."""
    splits = [scores for scores in summary.scores.values() if _has_structures(scores)]
    dice = [one["dice"] or 0 for scores in splits for one in scores.per_class.values()]
    return summary.status == "finished" and bool(dice) and max(dice) < LEAST_DICE


def outcome(summary: Summary) -> str:
    """`finished`, or one of `FAILURES`."""
    return LEARNED_NOTHING if learned_nothing(summary) else summary.status


def _has_structures(scores: SplitScores) -> bool:
    """On empty references, one false alarm is enough for a Dice of 0."""
    if scores.mean_dice is None:
        return False
    return scores.pixel is None or any(map(any, scores.pixel.confusion[1:]))
