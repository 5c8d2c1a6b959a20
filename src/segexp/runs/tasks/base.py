"""What `run` asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from segexp.data.modules.stream import StreamDataModule
from segexp.hardware import Hardware
from segexp.training.module import TaskModule


class Task(ABC):
    def __init__(self, job: Any) -> None:
        self.job = job

    @abstractmethod
    def build_module(self) -> TaskModule: ...

    @abstractmethod
    def build_data(self) -> StreamDataModule: ...

    @abstractmethod
    def validation_steps(self) -> Collection[int]:
        """Step 0 is before training."""

    @abstractmethod
    def callbacks(self) -> list[pl.Callback]:
        """The task's own. A CUDA graph must be able to replay them."""

    def activation_bytes(self) -> float:
        """What a batch keeps for its backward pass on each device; 0 if it is surely little."""
        return 0

    def starting_point(self) -> str | None:
        """The trained weights that it starts from, in words."""
        return None

    def obstacle_to_graph(self, module: Any) -> str | None:
        """What in the module keeps its step from being one CUDA graph."""
        return "your own parts may not be replayable" if self.job.spec.has_plugins else None

    def checkpoint_record(self) -> dict[str, Any]:
        """Plain values that say more about the weights than the config does."""
        return {}

    @abstractmethod
    def data_facts(self) -> dict[str, object]:
        """What only the opened data know, for the logger's copy of the config."""

    @abstractmethod
    def finished_summary(self) -> Any:
        """None unless the folder holds all that the job asks for."""

    @abstractmethod
    def write_results(self, hardware: Hardware, logger: Logger | None) -> Any:
        """Score the final checkpoint, write the folder, and return its summary."""
