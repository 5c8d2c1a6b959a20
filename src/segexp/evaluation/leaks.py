"""Weights must not have seen the patients that they are scored on."""

from collections.abc import Set

from segexp.data.dataset import Dataset
from segexp.data.readers.base import Case
from segexp.data.splits import listing
from segexp.errors import UserError


def refuse_seen_patients(dataset: Dataset, split: str, learned: Set[str], who: str) -> list[Case]:
    """The split's cases of patients among `learned`. A held-out split must have none."""
    cases = dataset.cases(split)
    seen = {case.patient for case in cases if dataset.identities(case) & learned}
    if seen and dataset.holds_out(split):
        raise UserError(
            f"{who} trained on {listing(sorted(seen), most=4)} of the {split} split, so a score "
            "there would be inflated. Keep to the same split and fold, or take other data."
        )
    return [case for case in cases if case.patient in seen]
