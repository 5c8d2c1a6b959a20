"""The LightningModule that segmentation and pretraining share."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from segexp.hardware import Hardware
from segexp.records.formats import FORMAT_VERSION, Status
from segexp.seeds import derive_seed
from segexp.specs.train import JobSpec
from segexp.training.graphs import GraphedStep
from segexp.training.optim import build_optimisers, learning_rate


@dataclass
class Progress:
    """All that a resumed run needs besides weights and optimiser state."""

    steps_done: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    outcome: Status | None = None  # set once training is over


class StepModule(pl.LightningModule):
    """Trains for a fixed number of steps, each a pure function of the weights, seed and position.

    Subclasses give `batch_loss`. Optimisation is manual, so that the whole step can be one graph.
    """

    def __init__(
        self,
        network: nn.Module,
        spec: JobSpec,
        total_steps: int,
        steps_per_epoch: float,
        hardware: Hardware,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = network.to(memory_format=torch.channels_last)
        self.spec, self.total_steps, self.hardware = spec, total_steps, hardware
        self.steps_per_epoch = steps_per_epoch
        self.progress = Progress()
        self.rate = 0.0
        self.before_update: list[Callable[[], None]] = []  # these see each step's gradients
        # Summed on the device and read now and then, because reading waits for the GPU.
        self.loss_sum = torch.zeros(())

    def batch_loss(self, *batch: Tensor) -> Tensor:
        raise NotImplementedError

    def checkpoint_record(self) -> dict[str, Any]:
        """Plain values that say what the weights are, for whoever loads them."""
        return {"config": self.spec.model_dump(mode="json")}

    def configure_optimizers(self) -> list[Optimizer]:
        return build_optimisers(self.spec, self.network)

    def on_train_start(self) -> None:
        self.loss_sum = self.loss_sum.to(self.device)
        self._groups = [g for optimiser in self.trainer.optimizers for g in optimiser.param_groups]
        for group in self._groups:
            # A checkpoint may have been written on another kind of device.
            group["lr"] = group["lr"].to(self.device)
            if "capturable" in group:
                group["capturable"] = self.device.type == "cuda"
        trainer = self.spec.trainer
        graphed = trainer.cuda_graphs and self.device.type == "cuda" and trainer.world_size == 1
        self._take_step = GraphedStep(self._step, self.device) if graphed else self._eager_step

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch  # a graph copies it straight into its own inputs

    def training_step(self, batch: Sequence[Tensor]) -> None:
        step = self.progress.steps_done
        self.rate = learning_rate(self.spec.optim, step, self.total_steps)
        for group in self._groups:
            group["lr"].fill_(self.rate * group["lr_scale"])
        self._generator().manual_seed(
            derive_seed(self.spec.seed, "dropout", f"{step}/{self.global_rank}")
        )
        self._take_step(*batch)
        self.progress.steps_done += 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]  # the data continue from `steps_done`, with no loop state
        checkpoint["segexp"] = {
            "format_version": FORMAT_VERSION,
            "loss_sum": self.loss_sum,
            "hardware": str(self.hardware),
            **self.checkpoint_record(),
            **asdict(self.progress),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint["segexp"]
        self.progress = Progress(**{name: record[name] for name in asdict(self.progress)})
        self.loss_sum = record["loss_sum"].clone()

    def _eager_step(self, *batch: Tensor) -> None:
        self._step(*(part.to(self.device, non_blocking=True) for part in batch))

    def _step(self, *batch: Tensor) -> None:
        loss = self.batch_loss(*batch)
        self.manual_backward(loss)
        for look in self.before_update:
            look()
        for optimiser in self.trainer.optimizers:
            optimiser.step()
            optimiser.zero_grad()
        self.loss_sum += loss.detach()

    def _generator(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[self.device.index]
        return torch.default_generator
