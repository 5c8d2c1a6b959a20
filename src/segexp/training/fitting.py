"""Handing a module to Lightning, in a run folder that no other process is using."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pytorch_lightning as pl
import torch
import yaml
from filelock import FileLock, Timeout
from pytorch_lightning.plugins.environments import LightningEnvironment

from segexp.errors import UserError
from segexp.files import write_text
from segexp.runs import RunFolder
from segexp.specs.train import JobSpec
from segexp.training.checkpoints import AtomicCheckpointIO, Checkpointer
from segexp.training.module import StepModule

log = logging.getLogger(__name__)


@contextmanager
def claiming(folder: RunFolder, spec: JobSpec) -> Iterator[None]:
    """Hold the folder. The lock goes with the process, however that ends."""
    lock = FileLock(folder.lock)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Another process is working in %s. Waiting for it.", folder.path)
        lock.acquire()
    except OSError as error:
        raise UserError(f"Cannot write to {folder.path}: {error.strerror}.") from error
    try:
        for leftover in folder.path.rglob(".partial-*"):
            leftover.unlink()
        config = yaml.safe_dump(spec.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_text(folder.config, config)
        yield
    finally:
        lock.release()


def fit(
    module: StepModule,
    data: pl.LightningDataModule,
    folder: RunFolder,
    callbacks: Sequence[pl.Callback],
) -> None:
    """Train to the end, from the folder's checkpoint if it has one."""
    spec = module.spec.trainer
    with _quiet_lightning(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        trainer = pl.Trainer(
            accelerator=module.hardware.device.type,
            devices=spec.devices,
            plugins=[AtomicCheckpointIO(), LightningEnvironment()],
            callbacks=[*callbacks, Checkpointer(folder.checkpoint, spec.checkpoint_seconds)],
            max_epochs=1,  # one pass over the steps that are left
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        resume_from = folder.checkpoint if folder.checkpoint.exists() else None
        trainer.fit(module, datamodule=data, ckpt_path=resume_from, weights_only=True)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its tips and warnings concern Trainer arguments, which users do not set."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield
