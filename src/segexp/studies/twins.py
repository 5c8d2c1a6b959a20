"""Refusing a study that would compare a run with itself.

Different configs can train alike, so variants are told apart by what they do: their first
weights, their batches, and where a few steps take them. The cheapest tests come first.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import xxhash
from torch import Tensor

from segexp.data.planning.components import Postprocessing
from segexp.errors import UserError
from segexp.files import digest
from segexp.runs.job import Job
from segexp.training.optim import learning_rate

_STEPS, _SAMPLES = 3, 4
_BATCHES = 32  # enough to meet an augmentation that only one sample in fifty gets
_RATES = 200


def refuse_twins(jobs: Sequence[Job]) -> None:
    # A variant's runs differ in seed and fold alone, so each pair needs one fold in common.
    by_fold: dict[object, dict[str, Job]] = defaultdict(dict)
    for job in jobs:
        by_fold[job.spec.data.fold].setdefault(job.variant, job)
    for variants in {tuple(variants): variants for variants in by_fold.values()}.values():
        suspects = [
            [replace(j, spec=j.spec.model_copy(update={"seed": 0})) for j in variants.values()]
        ]
        for feature in (_what_shows_only_later, _first_weights, _first_batches, _trained_weights):
            suspects = [alike for group in suspects for alike in _alike(group, feature)]
        for one, other, *_ in suspects:
            raise UserError(
                f"'{one.variant}' and '{other.variant}' come to the same thing: the same batches "
                "take the same first weights to the same place. Leave one out, or give it another "
                "study=."
            )


def _alike(jobs: Sequence[Job], feature: Callable[[Job], Hashable]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs if len(jobs) > 1 else ():
        groups[feature(job)].append(job)
    return [group for group in groups.values() if len(group) > 1]


def _what_shows_only_later(job: Job) -> str:
    spec, dataset = job.spec, job.dataset
    steps = np.linspace(0, job.steps - 1, _RATES).round().astype(int).tolist()
    later = {"precision", "stop_collapsed", "gradient_clip_val", "accumulate_grad_batches"}
    return digest(
        [job.steps, *(learning_rate(job.optim, step, job.steps) for step in steps)],
        [dataset.batch_size, dataset.content_digest("train"), dataset.content_digest("val")],
        [spec.trainer.model_dump(include=later), spec.callbacks.model_dump()],
        Postprocessing.of([dataset.plan], spec.scoring.largest_component).describe(),
        spec.scoring.flips,
    )


def _first_weights(job: Job) -> str:
    return _digest(job.build_network().parameters())


def _first_batches(job: Job) -> str:
    from segexp.runs.trial import first_batches  # it imports Lightning

    batches = islice(first_batches(job), _BATCHES)
    return _digest(batch[key] for batch in batches for key in ("image", "target"))


def _trained_weights(job: Job) -> str:
    from segexp.runs.trial import weights_after

    return _digest([weights_after(job, _STEPS, _SAMPLES)])


def _digest(tensors: Iterable[Tensor]) -> str:
    state = xxhash.xxh3_128()
    for tensor in tensors:
        state.update(tensor.detach().contiguous().numpy().tobytes())
    return state.hexdigest()
