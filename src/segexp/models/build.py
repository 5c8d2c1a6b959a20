"""From a spec to a network, and what that network costs."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from segexp.errors import UserError, import_extra
from segexp.models.init import seeded
from segexp.models.network import Network
from segexp.models.references import Reference
from segexp.models.unet import UNet
from segexp.specs.data import Plan
from segexp.specs.network import NetworkSpec


def build_network(spec: NetworkSpec, plan: Plan, seed: int) -> Network:
    """A randomly initialised network for the plan's input and classes.

    It reads no pretrained weights, so that a run loads wherever its folder goes.
    """
    in_channels, classes = plan.in_channels, len(plan.classes) + 1
    with seeded(seed, "construction"):
        kind = UNet if spec.model.architecture == "unet" else Reference
        network: Network = kind(in_channels, classes, spec, seed=seed)
    height, width = plan.patch_size
    if min(height, width) <= network.stride:
        raise UserError(
            f"The network shrinks its input {network.stride} times, which leaves nothing of a "
            f"{height} x {width} patch. Lower model.depth or raise data.patch_size."
        )
    return network


def synchronise_batch_norms(network: nn.Module, spec: NetworkSpec) -> None:
    """Across ranks. torch's own conversion drops the activation that timm's norms hold."""
    if spec.model.encoder:
        import_extra("timm.layers", "encoders").convert_sync_batchnorm(network)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(network)
    network.train(network.training)  # a frozen encoder's new norms must be frozen too


def count_parameters(network: nn.Module) -> dict[str, int]:
    trainable = sum(p.numel() for p in network.parameters() if p.requires_grad)
    return {
        "trainable": trainable,
        "frozen": sum(map(torch.numel, network.parameters())) - trainable,
    }


def training_flops_per_slice(network: Network, plan: Plan) -> float:
    """Forward plus backward, counted on a copy that holds no data."""
    shapes_only = copy.deepcopy(network).to("meta").train()
    images = torch.empty(2, plan.in_channels, *plan.patch_size, device="meta")
    with FlopCounterMode(display=False) as counter:
        torch.stack([logits.sum() for logits in shapes_only.outputs(images)]).sum().backward()
    return counter.get_total_flops() / len(images)
