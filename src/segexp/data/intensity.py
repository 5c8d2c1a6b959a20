"""Judging a scan's values by their bulk, so that spikes and padding change nothing."""

import math
from dataclasses import replace

import numpy as np

from segexp.specs.data import Bulk, Intensity
from segexp.volumes.volume import Volume

_SAMPLED_VOXELS = 50_000
_AIR_HU = (-1100, -850)
_LOWEST_OF_MR = -20  # CT has fat or air below this; MR and rescaled images have nothing
_HIGHEST_TISSUE_HU = 800
_STORED_OFFSET = 1024  # scanners store Hounsfield units raised by this, or by a multiple
_SPIKE_REACHES = 8


def bulk_of(channel: np.ndarray) -> Bulk:
    """The range of a channel's values, without its spikes and its padding."""
    step = math.ceil((channel.size / _SAMPLED_VOXELS) ** (1 / 3))
    values = np.sort(channel[::step, ::step, ::step].astype(np.float32), axis=None)
    floor, top = quantiles(values, 0.005, 1)
    # Padding and saturation repeat one value, however much of the scan they take.
    inner = values[values.searchsorted(floor, "right") : values.searchsorted(top)]
    if len(inner) == 0 or inner[0] == inner[-1]:  # a mask, or a drawing without noise
        tissue, high = quantiles(values, 0.75, 0.99)
        return Bulk(floor, tissue, high if high > floor else float(channel.max()))
    low, tissue, high = quantiles(inner, 0.005, 0.75, 0.99)
    # A floor of zero, or of air around CT, is the scan's own background.
    starts_at_zero = abs(low) < 0.03 * (high - low)
    if floor == 0 or (_AIR_HU[0] <= floor <= _AIR_HU[1] and not starts_at_zero):
        low = floor
    return Bulk(low, tissue, high)


def quantiles(ordered: np.ndarray, *shares: float) -> list[float]:
    return [float(ordered[round(share * (len(ordered) - 1))]) for share in shares]


def remove_outliers(channel: np.ndarray, reach: tuple[float, float]) -> np.ndarray:
    """Tame, in place, what lies beyond `reach`. Returns the voxels to take statistics from."""
    low, _, high = bulk_of(channel)
    below, above = (widths * (high - low) for widths in reach)
    if channel.min() < low - below:
        channel[channel < low - below] = low
    clipped = channel.max() > high + above
    if clipped:
        channel[channel > high + _SPIKE_REACHES * above] = low
        np.minimum(channel, high + above, out=channel)
    counted = channel[_box_around(channel > low)]
    if clipped:
        counted = counted[counted < np.float32(high + above)]
    return counted if counted.size and counted.min() < counted.max() else channel


def describe_outliers(reach: tuple[float, float]) -> str:
    """What `remove_outliers` does, in words."""
    below, above = reach
    return (
        "take the bulk as running from low, the 0.5th percentile, to high, the 99th, without the "
        "repeated values of padding and saturation (a background of 0 or of air is low), and let "
        f"w = high - low; set values under low - {below:g} w or over high + "
        f"{_SPIKE_REACHES * above:g} w to low, and clip the rest at high + {above:g} w; take "
        "statistics from the unclipped voxels within the bounding box of those above low"
    )


def unwindowed(image: Volume, window_hu: tuple[float, float]) -> Volume:
    """A CT that was stored with its window scaled to [0, 1], in Hounsfield units again."""
    low, high = window_hu
    return replace(image, array=image.array * np.float32(high - low) + np.float32(low))


def has_air(bulk: Bulk) -> bool:
    """Whether this looks like CT by itself. Resampled padding can reach far below air."""
    return -3100 <= bulk.low <= -800 and bulk.high > 0


def fault_as_ct(bulk: Bulk, most: Bulk | None = None) -> str | None:
    """Why these are not Hounsfield units. `most` has the highest values known to be such."""
    highest_low = max(_LOWEST_OF_MR, most.low + 20) if most else _LOWEST_OF_MR
    highest_tissue = max(_HIGHEST_TISSUE_HU, most.tissue + 200) if most else _HIGHEST_TISSUE_HU
    width, fault = bulk.high - bulk.low, f"{_span(bulk)}, which are not Hounsfield units"
    if bulk.low < -1500 and bulk.tissue < -700:
        return f"{fault}: they are about {_STORED_OFFSET} too low. Was it rescaled twice?"
    if bulk.low <= highest_low and bulk.tissue <= highest_tissue and width > 10:
        return None
    if bulk.tissue > highest_tissue or 900 < width < 4500:
        offset = _STORED_OFFSET * max(round(bulk.tissue / _STORED_OFFSET), 1)
        return f"{fault}. If it is CT, they are about {offset} too high: subtract that offset."
    return f"{fault}."


def unlike_training(bulk: Bulk, intensity: Intensity) -> str | None:
    """How a channel differs from the training scans', in a way that normalising cannot undo."""
    least, most = intensity.bulks or (None, None)
    if intensity.hounsfield:
        fault = fault_as_ct(bulk, most)
        return fault and f"{fault} The run trained on CT in Hounsfield units."
    if has_air(bulk) and (least is None or least.low > _LOWEST_OF_MR):
        return f"{_span(bulk)}, like CT in Hounsfield units, which the run did not train on."
    if intensity.window_hu and least and most:
        narrowest, widest = least.high - most.low, most.high - least.low
        overlaps = bulk.low < most.high and bulk.high > least.low
        if not (overlaps and narrowest / 4 < bulk.high - bulk.low < 4 * widest):
            return f"{_span(bulk)}; the training scans', from {least.low:.4g} to {most.high:.4g}."
    return None


def _span(bulk: Bulk) -> str:
    return f"runs from {bulk.low:.5g} to {bulk.high:.5g} in most of its values"


def _box_around(mask: np.ndarray) -> tuple[slice, ...]:
    in_plane = np.asarray(mask.any(axis=0))
    profiles = mask.any(axis=(1, 2)), in_plane.any(axis=1), in_plane.any(axis=0)
    occupied = map(np.flatnonzero, profiles)
    return tuple(slice(along[0], along[-1] + 1) if len(along) else slice(0) for along in occupied)
