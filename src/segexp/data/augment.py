"""Augmenting a whole batch at once, on the training device.

The host draws a few numbers per sample. The device does the rest in fixed-shape operations with
no random state, so that a step can be replayed as a CUDA graph. A patch's slices are warped alike,
as the channels of one picture.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segexp.data.grid import as_input
from segexp.seeds import random_stream
from segexp.specs.augment import AugmentSpec
from segexp.specs.data import Plan

_NOISE_OFFSETS = 2**20
_ELASTIC_KNOTS = 5
_SPREAD_OF_UNIT_RANGE = 0.25  # the usual standard deviation of an image scaled to [0, 1]


class Draw(IntEnum):
    """Columns of a sample's drawn numbers. After them: a 2x2 matrix, then elastic knots."""

    GAMMA = 0
    GAIN = 1
    OFFSET = 2
    NOISE_LEVEL = 3
    NOISE_START = 4
    BLUR = 5
    LOW_RESOLUTION = 6
    SLICE_STEP = 7


class Augmenter:
    def __init__(self, spec: AugmentSpec, plan: Plan, device: torch.device) -> None:
        self.spec, self.plan = spec, plan
        self.mirrors = spec.mirrors(plan)
        self.plane = plan.patch[1:]
        self.window_size = self._window_size()
        depth = plan.patch[0] + 2 * plan.context
        self.window_depth = depth + 2 * math.ceil((spec.slice_zoom - 1) * (depth - 1) / 2)
        self.slice_offsets = torch.arange(depth, device=device) - (depth - 1) / 2
        zscored = all(channel.method == "zscore" for channel in plan.intensity)
        self.spread = 1.0 if zscored else _SPREAD_OF_UNIT_RANGE
        rows, columns = (torch.arange(side) - (side - 1) / 2 for side in self.plane)
        self.pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).to(device)
        values = len(plan.intensity) * depth * math.prod(self.plane)
        noise = random_stream(0, "noise").standard_normal(values + _NOISE_OFFSETS, np.float32)
        self.noise_by_start = torch.from_numpy(noise).to(device).unfold(0, values, 1)

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        spec, rng = self.spec, random_stream(seed, "augment", step)

        def signed() -> np.ndarray:
            return rng.uniform(-1, 1, count)

        def chance(share: float) -> np.ndarray:
            return rng.random(count) < share

        columns = {
            Draw.GAMMA: spec.gamma ** signed(),
            Draw.GAIN: spec.contrast ** signed(),
            Draw.OFFSET: spec.brightness * self.spread * signed(),
            Draw.NOISE_LEVEL: spec.noise * self.spread * rng.random(count) * chance(1 / 3),
            Draw.NOISE_START: rng.integers(_NOISE_OFFSETS, size=count),
            Draw.BLUR: rng.uniform(0.3, 1, count) * chance(spec.blur),
            Draw.LOW_RESOLUTION: chance(spec.low_resolution),
            Draw.SLICE_STEP: np.where(chance(0.5 * spec.reverse_slices), -1.0, 1.0),
        }
        angle = np.radians(spec.rotation_degrees) * signed()
        turns = spec.quarter_turns * rng.integers(4, size=count) * np.pi / 2
        stretch = spec.stretch ** (signed() / 2)
        scales = spec.zoom ** signed() * np.array([stretch, 1 / stretch])
        mirrored = np.array([chance(0.5 * self.mirrors), chance(0.5 * self.mirrors)])
        if spec.turn_or_rotate:
            turned = chance(0.5)
            angle, turns = angle * (~turned & chance(0.5)), turns * turned
            mirrored = np.array([mirrored[0], ~mirrored[0]]) & turned & self.mirrors  # on one axis
        angle += turns
        scales *= np.where(mirrored, -1, 1)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        knots = rng.uniform(-1, 1, (2, _ELASTIC_KNOTS**2, count)) * chance(1 / 3)
        knots *= spec.elastic * min(self.plane)
        columns[Draw.SLICE_STEP] *= spec.slice_zoom ** signed()
        # grid_sample measures from -1 to 1 across the window, columns first.
        per_pixel = 2 / np.array(self.window_size[::-1])[:, None, None]
        geometry = [(part * per_pixel).reshape(-1, count) for part in (rotation * scales, knots)]
        numbers = np.vstack([*(columns[column] for column in Draw), *geometry])
        return torch.from_numpy(np.ascontiguousarray(numbers.T, np.float32))

    def __call__(self, windows: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Network inputs, and class probabilities (batch, classes, *patch_size) as targets.

        The targets are all zero at ignored pixels.
        """
        plan, places = self.plan, self._places(draws[:, len(Draw) :])
        images, labels = windows[:, :, :-1].float(), windows[:, :, -1]
        images = F.grid_sample(images.flatten(1, 2), places, align_corners=False)
        if self.spec.reverse_slices or self.spec.slice_zoom > 1:
            images, labels = self._resliced(images, labels, draws[:, Draw.SLICE_STEP, None])
        targets = self._targets(labels.narrow(1, plan.context, plan.patch[0]), places)
        images = self._vary_appearance(images, draws[:, : len(Draw), None, None, None].unbind(1))
        return as_input(images, plan), targets.unflatten(2, plan.patch_size)

    def _window_size(self) -> tuple[int, int]:
        """The area that a patch can come from, with the patch's parity so that pixels line up."""
        spec, (rows, columns) = self.spec, self.plane
        angles = np.radians(np.linspace(0, spec.rotation_degrees, 46))
        if spec.quarter_turns:
            angles = np.concatenate([angles, angles + np.pi / 2])
        cos, sin = np.abs(np.cos(angles)), np.abs(np.sin(angles))
        spans = (rows * cos + columns * sin).max(), (rows * sin + columns * cos).max()
        growth, slack = spec.zoom * spec.stretch**0.5, 2 * spec.elastic * min(rows, columns)
        margins = [
            math.ceil((s * growth + slack - side) / 2)
            for s, side in zip(spans, (rows, columns), strict=True)
        ]
        return rows + 2 * margins[0], columns + 2 * margins[1]

    def _places(self, geometry: Tensor) -> Tensor:
        matrices = geometry[:, :4].view(-1, 1, 2, 2)
        places = (self.pixels.flatten(0, 1) @ matrices[:, 0].mT).unflatten(1, self.plane)
        if self.spec.elastic:
            knots = geometry[:, 4:].reshape(-1, 2, _ELASTIC_KNOTS, _ELASTIC_KNOTS)
            shifts = F.interpolate(knots, self.plane, mode="bicubic")
            places = places + shifts.permute(0, 2, 3, 1)
        return places

    def _resliced(self, images: Tensor, labels: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The slices that lie `steps` apart: images between two, and labels from the nearer."""
        places = self.slice_offsets * steps + (self.window_depth - 1) / 2
        samples = torch.arange(len(images), device=images.device)[:, None]
        stacks = images.unflatten(1, (self.window_depth, -1))
        before, after = (stacks[samples, ends.long()] for ends in (places.floor(), places.ceil()))
        images = before.lerp_(after, places.frac()[..., None, None, None]).flatten(1, 2)
        return images, labels[samples, places.round().long()]

    def _targets(self, labels: Tensor, places: Tensor) -> Tensor:
        """(batch, classes, voxels). Each voxel adds its sources' weights to their classes, which
        costs hardly more for a hundred classes than for two."""
        classes, ignores = len(self.plan.classes) + 1, self.plan.ignore_label is not None
        batch, depth = labels.shape[:2]
        targets = places.new_zeros(batch, classes + ignores, depth, math.prod(self.plane))
        for sources, weights in self._sources(labels.flatten(2), places):
            found = sources.long()[:, None]
            if ignores:
                found.clamp_(max=classes)
            targets.scatter_add_(1, found, weights[:, None].expand_as(found))
        if ignores:  # a pixel counts wholly or not at all
            targets = targets[:, :-1] * (targets[:, -1:] == 0)
        return targets.flatten(2)

    def _sources(self, labels: Tensor, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The labels that each place is sampled from, and their weights."""
        height, width = self.window_size
        columns, rows = (
            (along.flatten(1)[:, None] + 1).mul_(side / 2).sub_(0.5).clamp_(0, side - 1)
            for along, side in zip(places.unbind(-1), (width, height), strict=True)
        )
        if self.spec.soft_labels:
            top, left = rows.floor().clamp_(max=height - 2), columns.floor().clamp_(max=width - 2)
            down, across = rows.sub_(top), columns.sub_(left)
            corners = product([(0, 1 - down), (width, down)], [(0, 1 - across), (1, across)])
            shares = [(row + column, a * b) for (row, a), (column, b) in corners]
        else:
            top, left, shares = rows.round(), columns.round(), [(0, torch.ones_like(rows))]
        pixels = left.long().add_(top.long(), alpha=width).expand(-1, labels.shape[1], -1)
        return ((labels[..., offset:].gather(2, pixels), weights) for offset, weights in shares)

    def _vary_appearance(self, images: Tensor, draws: tuple[Tensor, ...]) -> Tensor:
        spec = self.spec
        if spec.blur:
            blurred = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
            images = images.lerp(blurred, draws[Draw.BLUR])
        if spec.low_resolution:
            coarse = F.interpolate(F.avg_pool2d(images, 2), images.shape[-2:], mode="bilinear")
            images = images.lerp(coarse, draws[Draw.LOW_RESOLUTION])
        if spec.gamma > 1:
            low = images.amin((1, 2, 3), keepdim=True)
            span = images.amax((1, 2, 3), keepdim=True) - low + 1e-6
            logs = (images - low).div_(span).clamp_(min=1e-6).log_()
            images = logs.mul_(draws[Draw.GAMMA]).exp_().mul_(span).add_(low)
        if spec.contrast > 1 or spec.brightness:
            images = draws[Draw.OFFSET].addcmul(images, draws[Draw.GAIN])
        if spec.noise:
            noise = self.noise_by_start[draws[Draw.NOISE_START].flatten().long()]
            images = images.addcmul(noise.view_as(images), draws[Draw.NOISE_LEVEL])
        return images
