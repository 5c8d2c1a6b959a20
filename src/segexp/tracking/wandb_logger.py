"""W&B as a Lightning logger."""

from typing import Any

from pytorch_lightning.loggers import Logger

from segexp.tracking.wandb_run import PrivateRun


class PrivateWandbLogger(PrivateRun, Logger):
    """Lightning calls `finalize` when `fit` ends. The scores come later, so that does nothing."""

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Not sent: a module's or a DataModule's hold paths, and the config says the rest."""
