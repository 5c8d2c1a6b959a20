"""Whether a scan is the kind of input that a run was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segexp.data.intensity import bulk_of, unlike_training, unwindowed
from segexp.data.scans import read_image
from segexp.errors import UserError
from segexp.specs.data import Plan
from segexp.volumes.pictures import with_channels
from segexp.volumes.volume import Volume

_GO_AHEAD = "To go ahead all the same, add check_intensities=false."


def read_frames(paths: Sequence[Path], plan: Plan, check_intensities: bool = True) -> list[Volume]:
    """A scan's frames, each sliced as in training. `paths` are one file, or one per channel.

    A fourth axis is time where the run takes one channel, and channels otherwise.
    """
    image = read_image(paths, plan.headerless_axes)
    if plan.headerless_windowed and not image.has_geometry:
        image, check_intensities = _from_unit_range(image, plan, check_intensities), False
    image = with_channels(image, len(plan.intensity))
    frames = [image.array] if len(plan.intensity) > 1 else image.array[:, None]
    return [conform(replace(image, array=frame), plan, check_intensities) for frame in frames]


def conform(image: Volume, plan: Plan, check_intensities: bool = True) -> Volume:
    """The scan with its slices as in training. Refuses what cannot be converted."""
    image, path = with_channels(image, len(plan.intensity)), image.source.path
    if len(image.array) != len(plan.intensity):
        raise UserError(
            f"{path} has {len(image.array)} channels; the run takes {len(plan.intensity)}."
        )
    if image.has_geometry and not plan.oriented:
        raise UserError(
            f"{path} cannot be used: the run trained on pictures or arrays whose left, right, "
            "front and back are unknown. Give it files of that kind, or train on the raw scans."
        )
    require_geometry(image, plan)
    for channel, intensity in zip(image.array, plan.intensity, strict=True):
        if check_intensities and (fault := unlike_training(bulk_of(channel), intensity)):
            raise UserError(f"{path} {fault} {_GO_AHEAD}")
    return image.sliced(plan.slice_axis)


def require_geometry(image: Volume, plan: Plan) -> None:
    """Refuses a picture or a bare array, if the plan goes by millimetres or by directions."""
    needs_geometry = plan.needs_spacing or (plan.oriented and not plan.headerless_axes)
    if needs_geometry and not image.has_geometry:
        raise UserError(
            f"{image.source.path} holds no spacing or orientation, and the run trained on scans "
            "that do. Give it the original scan."
        )


def _from_unit_range(image: Volume, plan: Plan, check_intensities: bool) -> Volume:
    low, _, high = bulk_of(image.array[0])
    if check_intensities and (low < -0.01 or high > 1.01):
        raise UserError(
            f"{image.source.path} runs from {low:g} to {high:g}; the run expects [0, 1] here. "
            f"{_GO_AHEAD}"
        )
    window_hu = plan.intensity[0].window_hu  # any other normalisation is blind to the scale
    return unwindowed(image, window_hu) if window_hu else image
