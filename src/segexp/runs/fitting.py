"""Handing a task's module, data and callbacks to Lightning's Trainer."""

import logging
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy, Strategy

from segexp.errors import UserError
from segexp.graphs import WITHOUT_GRAPH
from segexp.hardware import Hardware
from segexp.models.build import synchronise_batch_norms
from segexp.plugins import is_plugin
from segexp.runs.fingerprint import spec_code
from segexp.runs.ranks import StartedRanks
from segexp.runs.tasks.base import Task
from segexp.seeds import derive_seed, forked_generators
from segexp.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpointer
from segexp.training.callbacks.choice import build_callbacks
from segexp.training.callbacks.monitor import NEVER, Monitor, OnProgress
from segexp.training.callbacks.seeding import SeedEachBatch
from segexp.training.graph_strategy import CudaGraphStrategy, unreplayable_callback
from segexp.training.module import TaskModule

log = logging.getLogger(__name__)

_USE_LESS = (
    "Lower data.batch_size, and make up for it with trainer.accumulate_grad_batches; or lower "
    "data.patch_size."
)


def fit(
    task: Task, hardware: Hardware, logger: Logger, on_progress: OnProgress | None = None
) -> None:
    """Train to the end, from the folder's checkpoint if it has one."""
    spec, folder = task.job.spec, task.job.folder
    seed = derive_seed(spec.seed, "fit")
    with _quiet_lightning(), _naming_lack_of_memory(), forked_generators(seed, hardware.device):
        _require_memory(task, hardware)
        module: Any = task.build_module()
        data = task.build_data()
        if spec.trainer.world_size > 1 and hardware.device.type == "cuda":
            synchronise_batch_norms(module.network)
        chosen, validation_steps = (
            build_callbacks(spec.callbacks, hardware.device),
            task.validation_steps(),
        )
        steps_per_epoch = data.samples / task.job.samples_per_step
        monitor = Monitor(
            folder.history,
            validation_steps,
            steps_per_epoch,
            on_progress or (lambda *_: None),
            stop_collapsed=spec.trainer.stop_collapsed,
        )
        record = {
            "config": spec.model_dump(mode="json"),
            "hardware": str(hardware),
            "user_code": spec_code(spec),
        }
        checkpointer = Checkpointer(
            folder.checkpoint, spec.trainer.checkpoint_seconds, record | task.checkpoint_record()
        )
        trainer = pl.Trainer(
            accelerator=hardware.device.type,
            devices=spec.trainer.devices,
            num_nodes=spec.trainer.num_nodes,
            strategy=choose_strategy(task, module, chosen, hardware),
            precision="bf16-mixed" if hardware.bf16 else "32-true",
            plugins=[AtomicCheckpointIO(), StartedRanks(spec.trainer.devices)],
            callbacks=[SeedEachBatch(spec.seed), monitor, *task.callbacks(), *chosen, checkpointer],
            logger=logger,
            max_steps=task.job.steps,
            max_epochs=math.ceil(task.job.steps / math.ceil(steps_per_epoch)),
            accumulate_grad_batches=spec.trainer.accumulate_grad_batches,
            gradient_clip_val=spec.trainer.gradient_clip_val,
            check_val_every_n_epoch=None,
            val_check_interval=NEVER,  # the monitor says when
            num_sanity_val_steps=-1 if 0 in validation_steps else 0,
            default_root_dir=folder.path / "callbacks",
            enable_checkpointing=any(isinstance(one, Checkpoint) for one in chosen),
            enable_progress_bar=any(isinstance(one, ProgressBar) for one in chosen),
            enable_model_summary=False,
        )
        resume_from = folder.checkpoint if folder.checkpoint.exists() else None
        trainer.fit(module, datamodule=data, ckpt_path=resume_from, weights_only=True)


def choose_strategy(
    task: Task, module: TaskModule, chosen: Sequence[pl.Callback], hardware: Hardware
) -> Strategy | str:
    spec = task.job.spec
    if spec.trainer.world_size > 1:
        return DDPStrategy(find_unused_parameters=spec.has_plugins)
    if not (spec.trainer.cuda_graphs and hardware.device.type == "cuda"):
        return "auto"
    if spec.trainer.accumulate_grad_batches > 1:
        obstacle: str | None = "it accumulates gradients"
    elif is_plugin(spec.optim.name):
        obstacle = f"{spec.optim.name} may count its steps on the host"
    else:
        obstacle = unreplayable_callback(chosen) or task.obstacle_to_graph(module)
    if obstacle:
        log.warning(WITHOUT_GRAPH, obstacle)
        return "auto"
    return CudaGraphStrategy(torch.device("cuda", 0))


@contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not re.search("out of memory|(can't|unable to) allocate", str(error), re.IGNORECASE):
            raise
        raise UserError(f"A training step does not fit in memory. {_USE_LESS}") from error


def _require_memory(task: Task, hardware: Hardware) -> None:
    """A GPU raises when it is full, where the system would stall or kill the process."""
    if hardware.device.type == "cpu" and hasattr(os, "sysconf"):
        needed = task.activation_bytes() / (2 if hardware.bf16 else 1)
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory:
            raise UserError(
                f"A training step needs at least {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f}. {_USE_LESS}"
            )


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its tips and warnings concern Trainer arguments, which users do not set."""
    with ExitStack() as undo, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        # DDP says so of 1 x 1 x 1 kernels, whose strides differ only along axes of size 1.
        warnings.filterwarnings("ignore", "Grad strides do not match")
        yield
