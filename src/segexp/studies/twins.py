"""Refusing a study that would compare a network with itself.

Different configs can build one network, so this looks at the networks: at their first weights,
and where those agree, at what they compute.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import torch
import xxhash
from torch import Tensor

from segexp.errors import UserError
from segexp.files import digest
from segexp.models.init import seeded
from segexp.runs.fingerprint import training_recipe
from segexp.runs.job import Job

_PROBE_PIXELS = 32


def refuse_twins(jobs: Sequence[Job]) -> None:
    by_variant = defaultdict(list)
    for job in jobs:
        by_variant[job.variant].append(job)
    # A variant's runs differ in seed and fold alone, so each pair needs one fold in common.
    by_recipe = defaultdict(list)
    for runs in by_variant.values():
        for job in {job.spec.data.fold: job for job in runs}.values():
            by_recipe[_recipe(job)].append(job)
    groups = {tuple(job.variant for job in alike): alike for alike in by_recipe.values()}
    for alike in groups.values():
        by_weights = defaultdict(list)
        for job in alike if len(alike) > 1 else ():
            reseeded = replace(job, spec=job.spec.model_copy(update={"seed": 0}))
            by_weights[_first_weights(reseeded)].append(reseeded)
        for suspects in by_weights.values():
            if len(suspects) > 1:
                _refuse_equal_behaviour(suspects)


def _recipe(job: Job) -> str:
    return digest(training_recipe(job), job.spec.init.encoder_lr_scale, job.spec.scoring)


def _first_weights(job: Job) -> str:
    state = xxhash.xxh3_128()
    for weight in job.build_network().parameters():
        state.update(weight.detach().contiguous().numpy().tobytes() + bytes([weight.requires_grad]))
    return state.hexdigest()


def _refuse_equal_behaviour(jobs: Sequence[Job]) -> None:
    behaviours = {job.variant: _behaviour(job) for job in jobs}
    for (one, first), (other, second) in combinations(behaviours.items(), 2):
        if first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-7):
            raise UserError(
                f"'{one}' and '{other}' come to the same thing: one network, with the same first "
                "weights, trained in the same way. Leave one out, or give it another study=."
            )


def _behaviour(job: Job) -> Tensor:
    """Outputs and gradients in training mode, for one random input and one draw of dropout."""
    network = job.build_network().train()
    size = max(2 * network.stride, _PROBE_PIXELS)
    with seeded(0, "probe"):
        outputs = network.outputs(torch.randn(2, job.dataset.plan.in_channels, size, size))
        torch.stack([(out * torch.randn_like(out)).mean() for out in outputs]).sum().backward()
    gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
    return torch.cat([part.detach().flatten() for part in (*outputs, *gradients)])
