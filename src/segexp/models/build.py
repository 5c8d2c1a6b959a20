"""From a spec to a network, and what that network costs."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from segexp.errors import UserError, import_extra
from segexp.models.foreign import build_foreign
from segexp.models.init import initialise, seeded
from segexp.models.network import Network
from segexp.models.references import Reference
from segexp.models.unet import UNet
from segexp.seeds import forked_generators
from segexp.specs.data import Plan
from segexp.specs.geometry import Axes, Geometry
from segexp.specs.network import NetworkSpec


def build_network(spec: NetworkSpec, plan: Plan, seed: int) -> Network:
    """A randomly initialised network for the plan's input and classes.

    It reads no pretrained weights, so that a run loads wherever its folder goes.
    """
    in_channels, classes = plan.in_channels, len(plan.classes) + 1
    with seeded(seed, "construction"):
        if spec.model.is_foreign:
            network: Network = build_foreign(spec.model, plan)
            initialise(network, spec.init.scheme, seed)
        elif spec.model.architecture == "unet":
            network = UNet(in_channels, classes, spec, seed=seed, **geometry_of(plan))
        else:
            network = Reference(spec, plan, seed)
    network.description = {"spec": _network_fields(spec), "plan": plan.model_dump(mode="json")}
    if not spec.model.is_foreign:
        refuse_tiny_input(network.stride, plan.patch_size, "data.patch_size")
    network.fit_to(plan)
    return network


def refuse_tiny_input(stride: Axes, size: Axes, option: str) -> None:
    used_up = [side <= by for side, by in zip(size, stride, strict=True)]
    if all(used_up) if len(size) == 3 else any(used_up):
        raise UserError(
            f"The network shrinks its input {max(stride)} times, which leaves nothing of a "
            f"{' x '.join(map(str, size))} patch. Lower model.depth or raise {option}."
        )


def geometry_of(source: Plan | Geometry) -> dict[str, Any]:
    """As `UNet` takes it."""
    return {name: getattr(source, name) for name in ("spatial_dims", "anisotropy", "patch_size")}


def describe_network(network: nn.Module) -> dict[str, Any] | None:
    """Plain values from which `rebuild_network` makes it again; None for a user's own object."""
    if isinstance(network, UNet):
        ends = {"in_channels": network.in_channels, "classes": network.classes}
        return ends | {
            "spec": _network_fields(network.spec),
            "geometry": geometry_of(network.image),
        }
    return network.description if isinstance(network, Network) else None


def rebuild_network(description: Mapping[str, Any]) -> Network:
    spec = NetworkSpec.parse(description["spec"])
    if "plan" in description:
        return build_network(spec, Plan.parse(description["plan"]), seed=0)
    ends = description["in_channels"], description["classes"]
    return UNet(*ends, spec, **description.get("geometry", {}))


def _network_fields(spec: NetworkSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", include=set(NetworkSpec.model_fields))


def synchronise_batch_norms(network: nn.Module) -> None:
    """Across ranks. A user's own kind of norm stays, since torch would put a plain one there."""
    for name, layer in list(network.named_modules()):
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            network.set_submodule(name, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
        elif isinstance(layer, nn.BatchNorm2d) and type(layer).__module__.startswith("timm."):
            convert = import_extra("timm.layers", "encoders").convert_sync_batchnorm
            network.set_submodule(name, convert(layer))  # which keeps the activation that it holds
    network.train(network.training)  # a frozen encoder's new norms must be frozen too


def count_parameters(network: nn.Module) -> dict[str, int]:
    trainable = sum(p.numel() for p in network.parameters() if p.requires_grad)
    return {
        "trainable": trainable,
        "frozen": sum(map(torch.numel, network.parameters())) - trainable,
    }


def training_flops_per_patch(network: Network, plan: Plan) -> float:
    return training_cost(network, plan).flops


@dataclass(frozen=True)
class Cost:
    """Of one patch's forward and backward pass."""

    flops: float
    activation_bytes: float  # what the backward pass needs kept, in float32


def training_cost(network: Network, plan: Plan) -> Cost:
    """Counted on a copy that holds no data, unless the network needs some."""
    with suppress(Exception):
        return _counted(network, plan, "meta")
    return _counted(network, plan, "cpu")


def _counted(network: Network, plan: Plan, device: str) -> Cost:
    counted, kept = copy.deepcopy(network).place(device).train(), {}

    def keep(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            kept[id(tensor)] = tensor
        return tensor

    with (
        forked_generators(0),
        torch.enable_grad(),
        FlopCounterMode(display=False) as counter,
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        images = torch.randn(2, plan.in_channels, *plan.patch_size, device=device)
        torch.stack([logits.sum() for logits in counted.outputs(images)]).sum().backward()
    kept_bytes = sum(tensor.nbytes for tensor in kept.values())
    return Cost(counter.get_total_flops() / len(images), kept_bytes / len(images))
