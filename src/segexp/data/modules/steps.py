"""An augmentation step of the user's own, or from MONAI or torchvision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segexp.errors import UserError
from segexp.plugins import (
    construct,
    explaining_failures,
    find_class_or_function,
    is_plugin,
    parameters_of,
)
from segexp.seeds import forked_generators
from segexp.specs.augment import AugmentSpec

_CONTRACT = (
    "An augmentation step takes a batch's images and targets, and returns both in their shapes. "
    "MONAI's dictionary transforms and torchvision's v2 transforms work too."
)


class Step:
    def __init__(self, name: str, transform: Any) -> None:
        self.name, self.transform = name, transform
        self.libraries = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
        if "monai" in self.libraries and not hasattr(transform, "keys"):
            raise UserError(f"{name} cannot move the labels with the image. Use {name}d.")

    def __call__(self, images: Tensor, targets: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        if hasattr(self.transform, "set_random_state"):
            self.transform.set_random_state(seed % 2**32)
        try:
            with forked_generators(seed, images.device), explaining_failures(f"{self.name} failed"):
                new_images, new_targets = self._applied(images.contiguous(), targets)
                shapes = new_images.shape, new_targets.shape
        except UserError as error:
            raise UserError(f"{error} {_CONTRACT}") from error
        if shapes != (images.shape, targets.shape):
            raise UserError(f"{self.name} changes the batch's shape. {_CONTRACT}")
        return new_images, new_targets

    def _applied(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self.libraries & {"monai", "torchvision"}:
            return self.transform(images, targets)
        # These libraries draw once a call, and fill what they expose with zeros: the background.
        masks = torch.cat([1 - targets[:, :1], targets[:, 1:]], 1)
        pairs = map(self._applied_to_one, images, masks, strict=True)
        images, maps = (
            torch.stack([one.as_subclass(Tensor) for one in parts])
            for parts in zip(*pairs, strict=True)
        )
        return images, torch.cat([1 - maps[:, :1], maps[:, 1:]], 1)

    def _applied_to_one(self, image: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        if "monai" in self.libraries:
            sample = self.transform({"image": image, "label": maps})
            return sample["image"], sample["label"]
        from torchvision import tv_tensors

        # torchvision clamps images to [0, 1].
        low, span = image.min(), (image.max() - image.min()).clamp(min=1e-6)
        image, maps = self.transform(tv_tensors.Image((image - low) / span), tv_tensors.Mask(maps))
        return image * span + low, maps


def build_step(spec: AugmentSpec) -> Step | None:
    if not is_plugin(spec.name):
        return None
    kind = find_class_or_function(spec.name, Callable)
    if not isinstance(kind, type):
        return Step(spec.name, partial(kind, **spec.options))
    if "keys" in parameters_of(kind) and "keys" not in spec.options:
        raise UserError(
            f"{spec.name} needs augment.options.keys=[image] if it changes intensities, or "
            "[image,label] if it moves pixels."
        )
    return Step(spec.name, construct(spec.name, kind, **spec.options))
