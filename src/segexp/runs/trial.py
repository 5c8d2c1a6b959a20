"""A job's first steps, outside any Trainer: to find mistakes early, and to tell twins."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from segexp.plugins import explaining_failures
from segexp.runs.job import Job
from segexp.runs.tasks.segmentation import SegmentationTask
from segexp.seeds import forked_generators
from segexp.training.callbacks.choice import build_callbacks


def try_out(job: Job) -> None:
    """Raise now what the user's loss, optimiser, augmentation step or callback would later."""
    build_callbacks(job.spec.callbacks, torch.device("cpu"))
    with explaining_failures("A trial step failed"):
        weights_after(job, steps=1, samples=2)


def first_batches(job: Job) -> Iterator[dict[str, Tensor]]:
    return SegmentationTask(job).build_data().batches_from(0)


def weights_after(job: Job, steps: int, samples: int) -> Tensor:
    """As one vector, after steps at the peak rate on the first `samples` of each batch."""
    with forked_generators(0):
        module = SegmentationTask(job).build_module().train()
        optimizer = module.build_optimizer()
        for batch in islice(first_batches(job), steps):

            def closure(batch: dict[str, Tensor] = batch) -> Tensor:
                optimizer.zero_grad()
                loss = module.batch_loss({key: part[:samples] for key, part in batch.items()})
                loss.backward()
                return loss

            optimizer.step(closure)  # type: ignore[arg-type]
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])
