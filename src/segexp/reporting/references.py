"""The scans and reference labels that a study was scored on."""

from functools import cached_property

from segexp.data.dataset import Dataset, open_dataset
from segexp.data.readers.base import Case
from segexp.errors import UserError
from segexp.reporting.scores import Scores
from segexp.specs.data import DataSpec
from segexp.typed_files import read_yaml


class References:
    """The dataset is opened when it is first needed; most of a report needs only run files."""

    def __init__(self, scores: Scores, root: str | None = None) -> None:
        self._runs = scores.scored() or list(scores.trained["run"])
        self._split, self._root = scores.split, root

    @cached_property
    def dataset(self) -> Dataset:
        newest = max(self._runs, key=lambda run: run.summary.finished_at)
        config = read_yaml(newest.folder.config)
        values = config.get("data", {}) if isinstance(config, dict) else {}
        try:
            dataset = open_dataset(
                DataSpec.parse(values | {"root": self._root or values.get("root")})
            )
        except UserError as error:
            raise UserError(f"{error} If the dataset has moved, add data_root=FOLDER.") from error
        return dataset.split_as(newest.summary.data)

    def cases(self, fold: str) -> list[Case]:
        """Refused if their labels are not those that the fold's runs were scored on."""
        record = next(r.summary.data for r in self._runs if str(r.summary.fold) == fold)
        dataset = self.dataset.split_as(record)
        if dataset.truth_digest(self._split) != record.truth_digests[self._split]:
            raise UserError(
                f"The labels of {record.name} have changed since the runs were scored. Repeat the "
                "study's command."
            )
        return dataset.cases(self._split)
