"""Anyone's `nn.Module` as a `Network`. What it needs is found by trying it."""

from collections.abc import Mapping
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.layers import convolutions, refuse_2d_layers
from segexp.models.network import Network
from segexp.plugins import construct, explaining_failures, find_class_or_function, parameters_of
from segexp.specs.data import Plan
from segexp.specs.geometry import Axes
from segexp.specs.network import ModelSpec

_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)


class Foreign(Network):
    """Until `fit_to` is called, batches reach `body` as they are."""

    stride: Axes = ()
    classes = 0  # not known yet
    channels_last = False

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self._orders: dict[int, list[int]] = {}  # by the number of outputs, which eval may lower

    def fit_to(self, plan: Plan) -> None:
        """Find the padding that makes the network take the plan's patches, and its layout."""
        if self.classes:
            return
        self.in_channels, self.classes = plan.in_channels, len(plan.classes) + 1
        patch = torch.zeros(2, plan.in_channels, *plan.patch_size)
        self.stride = self._least_stride(patch)
        if plan.spatial_dims == 2:
            self._fit_to_whole_slices(plan)
        self.choose_memory_format(plan)

    def heads(self, images: Tensor) -> list[Tensor]:
        images = images.contiguous(memory_format=self.memory_format(images))
        logits = self._logits(self.body(images), images)
        full, *coarser = (logits[place] for place in self._order(logits, images))
        if type(full.grad_fn).__name__.startswith(("Sigmoid", "Softmax")):
            raise UserError(
                "The network must return logits. Leave out its last softmax or sigmoid."
            )
        if full.shape[2:] != images.shape[2:]:
            if any(side % own for side, own in zip(images.shape[2:], full.shape[2:], strict=True)):
                raise UserError(
                    f"The network takes {list(images.shape[2:])} pixels to "
                    f"{list(full.shape[2:])}. It must keep the size, or divide it evenly."
                )
            mode = "bilinear" if images.ndim == 4 else "trilinear"
            full = F.interpolate(full, images.shape[2:], mode=mode)
        return [full, *coarser] if self.body.training else [full]

    def input_layers(self) -> list[nn.Module]:
        if not self.classes:
            return super().input_layers()
        return [layer for layer in convolutions(self) if layer.in_channels == self.in_channels]

    def logit_layers(self) -> list[nn.Module]:
        layers = convolutions(self.body)
        classes = self.classes or (layers and layers[-1].out_channels)
        return [layer for layer in layers if layer.out_channels == classes]

    def _logits(self, output: object, images: Tensor) -> list[Tensor]:
        """The class maps among whatever the network returns."""
        parts = list(output.values()) if isinstance(output, Mapping) else output
        tensors = [parts] if isinstance(parts, Tensor) else parts
        maps: list[Tensor] = []
        for part in tensors if isinstance(tensors, list | tuple) else ():
            if isinstance(part, Tensor) and part.ndim == images.ndim + 1:
                maps += part.unbind(1)  # DynUNet stacks its heads
            elif isinstance(part, Tensor) and part.ndim == images.ndim:
                maps.append(part)
        logits = [one for one in maps if one.shape[1] == (self.classes or maps[0].shape[1])]
        if not logits:
            found = ", ".join(str(list(one.shape)) for one in maps) or type(output).__name__
            raise UserError(
                f"The network must return logits of shape [batch, {self.classes or 'classes'}, "
                f"...], with the background as class 0. It returned {found}."
            )
        return logits

    def _order(self, logits: list[Tensor], images: Tensor) -> list[int]:
        """Largest first, and then deepest first: U-Net++ lists its final output last."""
        if len(logits) == 1:
            return [0]
        if len(logits) not in self._orders:
            if not torch.is_grad_enabled():
                with torch.inference_mode(False), torch.enable_grad():
                    logits = self._logits(self.body(images.clone()), images)
            ranks = [(-one.shape[-1], -_parameters_behind(one)) for one in logits]
            self._orders[len(logits)] = sorted(range(len(ranks)), key=ranks.__getitem__)
        return self._orders[len(logits)]

    def _least_stride(self, patch: Tensor) -> Axes:
        size, tried = patch.shape[2:], set()
        for stride in _STRIDES:
            self.stride = (stride,) * len(size)
            if self.padded(size) not in tried:
                tried.add(self.padded(size))
                with suppress(Exception):
                    self.try_on(patch)
                    return self.stride
        self.stride = (1,) * len(size)
        with explaining_failures(
            f"The network fails on {self.in_channels} channels (see data.context) of "
            f"{' x '.join(map(str, size))} pixels (see data.patch_size)"
        ):
            self.try_on(patch)
        return self.stride

    def _fit_to_whole_slices(self, plan: Plan) -> None:
        """Sizes a stride apart show whether it really takes all multiples."""
        padded = self.padded(plan.patch_size)
        for stride in (stride for stride in _STRIDES if stride >= self.stride[0]):
            if all(side % stride == 0 for side in padded) and self._takes_any(stride):
                self.stride = (stride, stride)
                return
        self.sees_whole_image = True

    def _takes_any(self, stride: int) -> bool:
        odd_multiples = [stride * (2 * (64 // stride) + 1) + more * stride for more in (0, 2)]
        try:
            for size in (odd_multiples, odd_multiples[::-1]):
                self.try_on(torch.zeros(1, self.in_channels, *size))
        except Exception:
            return False
        return True


def _parameters_behind(output: Tensor) -> int:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sum(hasattr(node, "variable") for node in seen)


def build_foreign(model: ModelSpec, plan: Plan) -> Foreign:
    """By MONAI's convention: `in_channels`, `out_channels`, and `spatial_dims` if it takes that."""
    name = model.architecture
    kind = find_class_or_function(name, nn.Module)
    ends = {"in_channels": plan.in_channels, "out_channels": len(plan.classes) + 1}
    parameters = parameters_of(kind)
    # Names also come from checkpoints, which must not be able to call just any function.
    if not isinstance(kind, type) and not ends.keys() <= parameters.keys():
        raise UserError(f"{name} must have the arguments in_channels and out_channels.")
    if "spatial_dims" in parameters:
        ends["spatial_dims"] = plan.spatial_dims
    if taken := sorted(ends.keys() & model.options.keys()):
        raise UserError(f"Leave out model.options.{taken[0]}, which follows from the data.")
    try:
        body = construct(name, kind, **ends, **model.options)
    except UserError as error:
        raise UserError(
            f"{error} It is given {', '.join(ends)}, and each model.options.NAME=VALUE."
        ) from error
    if not isinstance(body, nn.Module):
        raise UserError(f"{name} must return a torch.nn.Module, not {type(body).__name__}.")
    network = Foreign(body)
    try:
        network.fit_to(plan)
    except UserError:
        if plan.spatial_dims == 3 and "spatial_dims" not in ends:
            refuse_2d_layers(name, body, "`spatial_dims`")
        raise
    return network
