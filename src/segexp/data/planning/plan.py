"""Classes, grid and normalisation: the user's choice, else the reader's, else the data's."""

import math
from collections.abc import Sequence
from dataclasses import replace

from segexp.data.labels import MAX_CLASSES, LabelScheme
from segexp.data.planning.grids import Measures, candidate_grids, neighbouring_slices
from segexp.data.planning.normalisation import plan_intensity
from segexp.data.planning.trials import TrainingLabels
from segexp.data.readers.base import Description
from segexp.data.survey import Survey
from segexp.errors import UserError
from segexp.specs.data import DataSpec, Plan, SliceAxis
from segexp.volumes.volume import plane_of

LEAST_CEILING = 0.95  # the Dice that each class must keep on a grid that nobody asked for
_CLASS_SHARE_IN_3D = 0.8  # a step has too few patches to leave the classes to chance
_FEW_CLASSES = 4  # more are seldom all in one slice
_CLASS_SHARE_AMONG_MANY = 0.5
_MOST_STEPS_FOR_CLASSES = 1.65  # times the usual: 0.1 PFLOP with the largest patch
_VOXELS_PER_BATCH = 2**18  # in 3D
_VOXELS_PER_USUAL_STEP = 280_000  # the default 3D U-Net takes 0.1 PFLOP for 4,200 of these


def make_plan(
    spec: DataSpec, description: Description, scans: Sequence[Survey], labels: TrainingLabels
) -> Plan:
    """`scans` are all outside the test set. They give the list of classes, and what is read from
    headers and images, so that folds agree on it. Of label maps, only `labels` have a say."""
    training = list(labels.surveys.values())
    scheme = _label_scheme(spec, description, scans)
    if not any(survey.labels.keys() & scheme.classes for survey in training):
        raise UserError("No training label map holds any of the classes to segment.")
    planes = [plane_of(survey.shape, survey.spacing_mm) for survey in scans]
    common: SliceAxis = planes[0] if len(set(planes)) == 1 else "coarsest"
    slice_axis = spec.slice_axis or description.slice_axis or common
    everyone, trained = Measures.of(scans, slice_axis), Measures.of(training, slice_axis)
    if spec.spatial_dims == 3 and everyone.shapes[:, 0].max() == 1:
        raise UserError(
            "These images have one slice each, so a 3D network has nothing to look across. "
            "Use a 2D one, such as model=unet."
        )
    for option in ("spacing_mm", "slice_spacing_mm", "context_mm"):
        if everyone.spacings_mm is None and isinstance(getattr(spec, option), float):
            raise UserError(f"data.{option} cannot apply: these files hold no spacing.")
    neighbours = neighbouring_slices(spec, everyone, trained)
    if spec.context_mm and not neighbours["context"]:
        raise UserError(
            "data.context_mm has no effect without neighbouring slices in 2D. Set it to null."
        )
    settled = {
        "dataset": description.name,
        "synthetic": description.synthetic,
        "classes": scheme.classes,
        "regions": scheme.regions,
        "ignore_label": scheme.ignore,
        "intensity": [
            plan_intensity(spec, description, channel, scans, training, scheme.classes)
            for channel in range(len(scans[0].bulks))
        ],
        "slice_axis": slice_axis,
        "crop": spec.crop,
        "whole_slices": spec.patch_size == "whole",
        "rare_share": spec.rare_share,
        "class_share": _class_share(spec, len(scheme.classes)),
        **neighbours,
        "repeat_channels": spec.repeat_channels,
        "headerless_axes": description.headerless_axes,
        "headerless_windowed": description.headerless_windowed,
        "oriented": description.oriented,
        "cardiac": description.cardiac,
    }

    *coarser, finest = (
        Plan.parse(settled | grid) for grid in candidate_grids(spec, everyone, trained)
    )
    plan = next((plan for plan in coarser if _labels_survive(labels, plan)), finest)
    return labels.with_postprocessing(plan)


def default_batch_size(plan: Plan) -> int:
    """About as many pixels as eight patches of 128 x 128, in a multiple of 4 from 8 to 16.

    In 3D about twice as many, in an even number from 2 to 8.
    """
    if plan.spatial_dims == 3:
        return min(max(2 * round(_VOXELS_PER_BATCH / math.prod(plan.patch) / 2), 2), 8)
    return min(max(4 * (2 * 128**2 // math.prod(plan.patch)), 8), 16)


def default_steps(plan: Plan, description: Description) -> int:
    """The dataset's own budget, and more for many classes. In 3D, dear steps are fewer."""
    if plan.spatial_dims == 2:
        more = min(max(len(plan.classes) / _FEW_CLASSES, 1), _MOST_STEPS_FOR_CLASSES)
        return round(description.default_steps * more)
    # Slices that are thick or few are pooled less, which doubles or quadruples a voxel's cost.
    flatness = max(plan.anisotropy, 16 / plan.patch[0])
    cost = 1 if flatness < 2 else 2 if flatness < 4 else 4
    voxels = cost * default_batch_size(plan) * math.prod(plan.patch)
    return math.ceil(description.default_steps * min(_VOXELS_PER_USUAL_STEP / voxels, 1))


def _class_share(spec: DataSpec, classes: int) -> float:
    if spec.class_share is not None:
        return spec.class_share
    if spec.spatial_dims == 3:
        return _CLASS_SHARE_IN_3D
    return _CLASS_SHARE_AMONG_MANY if classes > _FEW_CLASSES else 0.0


def _labels_survive(labels: TrainingLabels, plan: Plan) -> bool:
    uncropped = plan.model_copy(update={"crop": None})  # no spacing makes up for a user's crop
    return min(labels.ceilings(uncropped).values()) >= LEAST_CEILING


def _label_scheme(spec: DataSpec, description: Description, scans: Sequence[Survey]) -> LabelScheme:
    scheme = description.labels
    if not scheme.classes:
        found = sorted({label for survey in scans for label in survey.labels})
        scheme = replace(scheme, classes={label: f"class_{label}" for label in found})
    wanted = spec.classes or description.default_classes or "all"
    if wanted != "all":
        scheme = scheme.select(wanted)
    if len(scheme.classes) > MAX_CLASSES:
        raise UserError(
            f"The label maps hold {len(scheme.classes)} different values; the limit is "
            f"{MAX_CLASSES}. Are images and labels swapped?"
        )
    return scheme
