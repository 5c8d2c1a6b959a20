"""Handing a module to Lightning, in a run folder that no other process is using."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pytorch_lightning as pl
import yaml
from filelock import FileLock, Timeout

from segexp.errors import UserError
from segexp.files import write_text
from segexp.hardware import Hardware
from segexp.models.build import synchronise_batch_norms
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import RunFolder
from segexp.runs.ranks import Rank, StartedRanks, as_rank_zero
from segexp.specs.logger import LoggerSpec
from segexp.specs.train import JobSpec
from segexp.tracking.tracker import Tracker
from segexp.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpointer
from segexp.training.callbacks.monitor import OnProgress
from segexp.training.module import StepModule

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: RunFolder, spec: JobSpec) -> Iterator[None]:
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


class Training:
    """Calls `train` on every rank, unless the folder's checkpoint is already the final one."""

    def __init__(
        self,
        spec: JobSpec,
        folder: RunFolder,
        hardware: Hardware,
        train: Callable[[Tracker, OnProgress], None],
    ) -> None:
        self.folder, self.train = folder, train
        self.rank = Rank.of_this_process(spec.trainer, hardware.device.type == "cuda", folder.path)

    def follow(self) -> None:
        """Call before `locked`. Here the ranks that SLURM started do their share."""
        if self.rank.number and not self._is_over():
            with self.rank.joined():
                self._train_unseen()

    def lead(self, tracker: Tracker, on_progress: OnProgress) -> None:
        if not self._is_over():
            with as_rank_zero(self.rank, self._train_unseen):
                self.train(tracker, on_progress)

    def _train_unseen(self) -> None:
        self.train(Tracker(LoggerSpec(name="none"), self.folder.path, "", "", {}), lambda *_: None)

    def _is_over(self) -> bool:
        checkpoint = self.folder.checkpoint
        return checkpoint.exists() and bool(read_checkpoint(checkpoint)["segexp"]["outcome"])


def fit(
    module: StepModule,
    data: pl.LightningDataModule,
    folder: RunFolder,
    callbacks: Sequence[pl.Callback],
) -> None:
    """Train to the end, from the folder's checkpoint if it has one."""
    spec = module.spec.trainer
    if spec.world_size > 1 and module.hardware.device.type == "cuda":
        synchronise_batch_norms(module.network, module.spec)
    with _quiet_lightning():
        trainer = pl.Trainer(
            accelerator=module.hardware.device.type,
            devices=spec.devices,
            num_nodes=spec.num_nodes,
            strategy="ddp" if spec.world_size > 1 else "auto",
            use_distributed_sampler=False,
            plugins=[AtomicCheckpointIO(), StartedRanks(spec.devices)],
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
