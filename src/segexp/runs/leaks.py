"""Pretrained weights pass on the patients that they have learned from."""

from segexp.data.dataset import Dataset
from segexp.evaluation.leaks import refuse_seen_patients
from segexp.models.pretraining.transfer import Pretrained


def learned_from(dataset: Dataset, pretrained: Pretrained | None) -> list[str]:
    return sorted(dataset.training_identities().union(pretrained.train_scans if pretrained else ()))


def refuse_leak(pretrained: Pretrained, dataset: Dataset) -> None:
    for split in ("val", "test"):
        refuse_seen_patients(dataset, split, pretrained.train_scans, str(pretrained.source))
