"""The gradients that a run's final weights get from its own loss and training batches."""

import copy
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from segexp.analysis.subject import Subject
from segexp.data.modules.segmentation import SegmentationDataModule
from segexp.models.anatomy import Layer
from segexp.seeds import forked_generators
from segexp.training.callbacks.gradients import Flow
from segexp.training.losses import supervise
from segexp.training.segmentation import SegmentationModule

_BUDGET_FLOPS, _MOST_BATCHES = 2e11, 8
_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class Gradients:
    batches: int
    flows: dict[Layer, Flow]  # of the layers that learn, pooled over the batches
    samples: dict[Layer, np.ndarray]  # some of each one's signed gradients, to draw


def measure_gradients(subject: Subject, batches: int | None = None) -> Gradients:
    spec, plan, hardware = (
        subject.segmenter.spec,
        subject.segmenter.plan,
        subject.segmenter.hardware,
    )
    # A copy, because a training pass moves the statistics of batch norms.
    network = copy.deepcopy(subject.segmenter.network).train()
    weights = {layer: network.get_parameter(f"{layer.name}.weight") for layer in subject.layers}
    weights = {layer: weight for layer, weight in weights.items() if weight.requires_grad}
    if not weights:
        return Gradients(0, {}, {})
    module = SegmentationModule(network, spec.loss).to(hardware.device)
    module.follow(plan)
    flops_per_batch = subject.flops_per_patch * subject.dataset.batch_size
    batches = batches or subject.affordable(_BUDGET_FLOPS, flops_per_batch, _MOST_BATCHES)

    flows: dict[Layer, Flow] = {}
    samples: dict[Layer, list[np.ndarray]] = {layer: [] for layer in weights}
    stream = SegmentationDataModule(subject.dataset, spec.augment, spec.seed).batches_from(0)
    for step, batch in enumerate(islice(stream, batches)):
        images, targets = (batch[part].to(hardware.device) for part in ("image", "target"))
        with forked_generators(step, hardware.device), hardware.autocast():
            # Deep supervision would send gradients to a level that the prediction never hears.
            outputs = [network(images)]
        loss = supervise(module.loss, outputs, targets, masked=plan.ignore_label is not None)
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        for (layer, weight), gradient in zip(weights.items(), gradients, strict=True):
            flow = Flow.of(weight, gradient)
            flows[layer] = flows[layer] + flow if step else flow
            size = min(_SAMPLE_SIZE // batches, flow.count)
            chosen = np.random.default_rng(step).choice(flow.count, size, replace=False)
            samples[layer].append(gradient.flatten().cpu().numpy()[chosen])
    return Gradients(batches, flows, {k: np.concatenate(v) for k, v in samples.items()})
