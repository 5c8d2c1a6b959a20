"""Letting the other runs of this process queue their steps."""

from typing import Any

import pytorch_lightning as pl
import torch

from segexp.lanes import giving_way


class GiveWay(pl.Callback):
    """It comes before the callbacks that read the loss, which would wait and hold up all lanes."""

    def on_train_batch_end(self, trainer: Any, module: pl.LightningModule, *_: object) -> None:
        with giving_way():
            if module.device.type == "cuda" and trainer.log_every_n_steps == 1:
                torch.cuda.current_stream().synchronize()
