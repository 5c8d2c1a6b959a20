"""Weights must not have seen the patients that they are scored on."""

from segexp.data.dataset import Dataset
from segexp.data.readers.base import Case
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.files import digest
from segexp.models.pretraining.transfer import Pretrained


def identities(dataset: Dataset, case: Case) -> set[str]:
    """Synapse's raw and preprocessed copies of a scan differ in content, and share its number."""
    number = {digest("synapse", case.patient)} if dataset.plan.dataset == "synapse" else set()
    return {dataset.surveys[case].image_digest, *number}


def learned_from(dataset: Dataset, pretrained: Pretrained | None) -> list[str]:
    own = {one for case in dataset.cases("train") for one in identities(dataset, case)}
    return sorted(own | pretrained.train_scans if pretrained else own)


def refuse_leak(pretrained: Pretrained, dataset: Dataset) -> None:
    for split in ("val", "test"):
        cases = dataset.cases(split)
        seen = {
            case.patient for case in cases if identities(dataset, case) & pretrained.train_scans
        }
        if seen:
            raise UserError(
                f"{pretrained.source} trained on {listing(sorted(seen))}, which this run holds out "
                f"as {split} patients. Take weights from the same split and fold, or other data."
            )
