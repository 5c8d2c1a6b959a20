"""Whether a scan is the kind of input that a run was trained on."""

from dataclasses import replace

import numpy as np

from segexp.data.survey import looks_like_hounsfield
from segexp.errors import UserError
from segexp.specs.data import Plan
from segexp.volumes.volume import Volume

_AIR_HU = (-3100, -800)  # from the padding outside a scanner's field of view up to air


def conform(image: Volume, plan: Plan) -> Volume:
    """The scan with its slices as in training. Refuses what cannot be converted."""
    path = image.source.path
    if len(image.array) != len(plan.intensity):
        raise UserError(
            f"{path} has {len(image.array)} channels; the run takes {len(plan.intensity)}."
        )
    headerless = image.source.nifti is None
    if headerless:
        _check_headerless(image, plan)
    elif not plan.oriented:
        raise UserError(
            f"{path} cannot be used: the run trained on arrays whose left, right, front and back "
            "are unknown. Give it files of that kind, or train on the raw NIfTI scans."
        )
    if not (headerless and plan.headerless_windowed):
        for channel, intensity in zip(image.array, plan.intensity, strict=True):
            _check_intensities(image, channel, intensity.hounsfield)
    return image.sliced(plan.slice_axis)


def conformed_frames(image: Volume, plan: Plan) -> list[Volume]:
    """A fourth axis is time where the run takes one channel, and channels otherwise."""
    if len(plan.intensity) > 1:
        return [conform(image, plan)]
    return [conform(replace(image, array=frame[None]), plan) for frame in image.array]


def _check_headerless(image: Volume, plan: Plan) -> None:
    path = image.source.path
    if plan.spacing_mm or (plan.oriented and not plan.headerless_axes):
        raise UserError(
            f"{path} holds no spacing or orientation, and the run trained on scans that do. "
            "Give it the NIfTI file."
        )
    low, high = image.array.min(), image.array.max()
    if plan.headerless_windowed and (low < -0.01 or high > 1.01):
        raise UserError(f"{path} runs from {low:g} to {high:g}; the run expects [0, 1] here.")


def _check_intensities(image: Volume, channel: np.ndarray, hounsfield: bool) -> None:
    low, high = float(channel.min()), float(channel.max())
    is_ct = _AIR_HU[0] <= low <= _AIR_HU[1] and high > 0
    if hounsfield and not looks_like_hounsfield(low, high):
        fault = "the run trained on CT in Hounsfield units"
    elif is_ct and not hounsfield and np.mean(channel < _AIR_HU[1]) > 0.02:
        fault = "looks like CT in Hounsfield units, which the run did not train on"
    else:
        return
    raise UserError(f"{image.source.path} runs from {low:g} to {high:g}, and {fault}.")
