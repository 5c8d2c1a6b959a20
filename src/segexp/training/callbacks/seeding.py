"""Randomness that follows from the seed and the step, so that a resumed run repeats it."""

from typing import Any

import pytorch_lightning as pl

from segexp.seeds import derive_seed, seed_global_generators


class SeedEachBatch(pl.Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        per_step = trainer.accumulate_grad_batches
        position = f"{trainer.global_step * per_step + batch_idx % per_step}/{trainer.global_rank}"
        seed_global_generators(derive_seed(self.seed, "dropout", position), module.device)
