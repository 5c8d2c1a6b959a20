"""Each patient's part in a mean over classes of means over cases."""

import pandas as pd

_REPLICATE = ["variant", "seed"]
_PATIENT = [*_REPLICATE, "fold", "patient"]


class PatientScores:
    """Scores by patient and class. A blank means that neither mask has the class.

    A false alarm is a scored case and a correct blank is none, so runs differ in what they average
    over, and a plain score for each patient cannot add up to a run's mean. Jackknife pseudo-values
    do, and vary as that mean would with other patients. With no blanks they are the plain scores.
    """

    def __init__(self, cases: pd.DataFrame, column: str, perfect: float) -> None:
        """`cases` has a row per run, case and class. A run with only blanks scores `perfect`."""
        scans = cases.groupby([*_PATIENT, "class"])[column].agg(["sum", "count", "size"])
        # A patient weighs one, shared among their scans.
        self._totals = (scans["sum"] / scans["size"]).unstack("class", fill_value=0)
        self._weights = (scans["count"] / scans["size"]).unstack("class", fill_value=0)
        self._perfect = perfect

    def values(self, class_name: str | None = None) -> pd.DataFrame:
        """A row per run and patient, for one class or the mean over all. A seed's folds pool."""
        totals, weights = self._totals, self._weights
        if class_name is not None:
            totals = totals.reindex(columns=[class_name], fill_value=0)
            weights = weights.reindex(columns=[class_name], fill_value=0)
        all_totals = totals.groupby(_REPLICATE).transform("sum")
        all_weights = weights.groupby(_REPLICATE).transform("sum")
        mean = _mean_over_classes(all_totals, all_weights).fillna(self._perfect)
        without = _mean_over_classes(all_totals - totals, all_weights - weights).fillna(mean)
        replicates = without.groupby(_REPLICATE)
        influence = (replicates.transform("size") - 1) * (replicates.transform("mean") - without)
        columns = {"value": mean + influence, "scored": weights.sum(axis=1) > 0}
        return pd.DataFrame(columns).reset_index()


def _mean_over_classes(totals: pd.DataFrame, weights: pd.DataFrame) -> pd.Series:
    return (totals / weights.where(weights > 0)).mean(axis=1)
