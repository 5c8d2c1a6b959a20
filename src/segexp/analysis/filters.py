"""How close a layer's kernels are to the uniform (box) filter."""

import math
from dataclasses import dataclass

import torch
from scipy.special import betaincinv
from torch import Tensor

# A weight (out, in, *kernel) is made constant along this axis and all later ones.
EACH_KERNEL = 2
WHOLE_LAYER = 1  # what `model.uniform_layers` leaves, but for a gain per channel


@dataclass(frozen=True)
class Similarity:
    """The share of a layer's energy that survives making it uniform: a squared cosine."""

    value: float  # 1 for box filters, 0 for kernels that each sum to zero
    chance: float  # its mean for independent random weights
    chance_range: tuple[float, float]  # which 95% of such layers fall in

    @property
    def verdict(self) -> str:
        low, high = self.chance_range
        if math.isnan(self.value):
            return "all zero"
        return "smoother" if self.value > high else "sharper" if self.value < low else "alike"


@torch.no_grad()
def similarity(weight: Tensor, first_axis: int = EACH_KERNEL) -> Similarity:
    cells = math.prod(weight.shape[first_axis:])
    means = weight.double().flatten(first_axis).mean(-1)
    value = cells * means.square().sum() / weight.double().square().sum()
    # For Gaussian weights this is a ratio of chi-squared sums, which follows a beta distribution.
    kept = means.numel()
    low, high = betaincinv(kept / 2, kept * (cells - 1) / 2, [0.025, 0.975])
    return Similarity(float(value), 1 / cells, (float(low), float(high)))
