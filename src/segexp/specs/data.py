"""What the user asks of the data, and the plan that is settled from that and the data itself."""

from collections.abc import Container
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from segexp.errors import UserError
from segexp.specs.base import Share, Spec, Text

Pixels = Annotated[int, Field(ge=8, le=2048)]
Size = Annotated[
    tuple[Pixels, Pixels], BeforeValidator(lambda v: (v, v) if isinstance(v, int) else v)
]
PatchSize = Size | tuple[Annotated[int, Field(ge=2, le=512)], Pixels, Pixels]
SliceAxis = Literal["axial", "coronal", "sagittal", "coarsest"]


class DataSpec(Spec):
    name: str = "phantom"
    """A built-in reader, or `package.module:Class` for your own."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own reader."""
    root: Text | None = None
    """The dataset's folder, as downloaded."""
    images: Text | None = None
    """For `data=folder` with an unusual layout: a pattern such as images/*_training.tif."""
    labels: Text | None = None
    """The labels' pattern, such as manual/*_manual1.gif; files pair by what the stars stand for."""
    classes: tuple[Text, ...] | Literal["all"] | None = None
    """The classes to segment, such as [lv]; `all` gives Synapse's 13 organs."""
    ignore_label: int | None = Field(None, ge=1, le=65535)
    """The id of voxels that nobody annotated, if the dataset does not declare it."""
    class_order: Literal["transunet", "emcad", "samed", "raw"] | tuple[str, ...] | None = None
    """For preprocessed Synapse files: transunet, emcad, samed, raw, or the organs in id order."""
    patient_pattern: str | None = None
    """For `data=folder`: a regular expression whose first group is a case's patient."""
    modality: Literal["ct", "mr"] | None = None
    """For `data=folder`: overrides what the dataset declares or its intensities suggest."""
    split: Text | None = None
    """kfold, a named split, a split file, or overfit; by default the dataset's usual one."""
    fold: NonNegativeInt | Literal["all"] = 0
    """The fold to validate on; `all` trains on every patient outside the test set."""
    folds: int = Field(5, ge=2)
    """The number of folds, where the split does not fix them."""
    inner_split: bool = False
    """Validate on a fifth of the fold's training patients, and leave its own validation out."""
    fraction: float = Field(1.0, gt=0, le=1)
    """The share of training patients to use; smaller shares nest inside larger ones."""
    train_patients: PositiveInt | None = None
    """At most this many training patients, before `fraction`."""
    spatial_dims: Literal[2, 3] = 2
    """Whether the network sees slices or blocks of them; `model=unet3d` sets 3."""
    slice_axis: SliceAxis | None = None
    """axial, coronal, sagittal or coarsest."""
    spacing_mm: PositiveFloat | Literal["native"] | None = None
    """In-plane spacing to resample to; by default the coarsest that the labels survive."""
    slice_spacing_mm: PositiveFloat | Literal["native"] | None = None
    """Gap between slices to resample to; by default native in 2D, and the usual gap in 3D."""
    resize: Size | None = None
    """Resize whole slices to this many pixels instead."""
    crop: Size | None = None
    """Centre-crop or pad each slice to this many pixels."""
    normalization: Literal["zscore", "minmax", "window"] | None = None
    """Per volume (zscore, minmax), or a fixed CT window."""
    window_hu: tuple[float, float] | None = None
    """The CT window."""
    patch_size: PatchSize | Literal["whole"] | None = None
    """Training patch: [rows,columns], [slices,rows,columns] in 3D, or whole slices."""
    foreground_share: Share = 0.0
    """The share of patches placed near a labelled structure."""
    rare_share: Share = 0.33
    """Extra patches go to rare classes, until each is in its equal part of this share."""
    class_share: Share | None = None
    """The share of patches put on a random class; by default 0.8 in 3D, 0.5 with many classes."""
    context: Annotated[int, Field(ge=0, le=8)] | Literal["auto"] = 0
    """In 2D, neighbouring slices on each side, given as extra channels; `auto` is 1 or 2."""
    context_mm: PositiveFloat | None = None
    """The distance between those neighbours, to the nearest slice; by default as `context` says."""
    repeat_channels: int = Field(1, ge=1, le=4)
    """Copies of each channel; 3 makes greyscale look like RGB."""
    batch_size: PositiveInt | None = None
    """Patches per step, over all devices; by default 8 to 16 in 2D, and 2 to 8 in 3D."""

    def refuse_idle_context(self, typed: Container[str]) -> None:
        """Only where it was typed: a recipe's context is meant for its 2D networks."""
        if self.spatial_dims == 3 and self.context and "data.context" in typed:
            raise UserError("'data.context' has no effect on a 3D patch. Leave it out.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if bool(self.images) != bool(self.labels):
            raise ValueError("Give both data.images and data.labels, or neither.")
        if self.resize and self.spacing_mm:
            raise ValueError("Give data.resize or data.spacing_mm, and set the other to null.")
        if self.spatial_dims == 2 and isinstance(self.patch_size, tuple) and self.patch_size[2:]:
            raise ValueError(
                "A data.patch_size of three axes needs model=unet3d, or data.spatial_dims=3."
            )
        if self.window_hu and self.window_hu[0] >= self.window_hu[1]:
            raise ValueError("data.window_hu is [lowest, highest], such as [-125,275].")
        if self.window_hu and self.normalization not in (None, "window"):
            raise ValueError(f"data.window_hu has no effect with {self.normalization}.")
        return self


class Bulk(NamedTuple):
    """Where a channel's values lie, spikes and padding apart."""

    low: float
    tissue: float  # the upper quartile, which in CT is soft tissue
    high: float


class Intensity(Spec):
    """How one input channel is normalised."""

    method: Literal["zscore", "minmax", "window"]
    window_hu: tuple[float, float] | None = None
    hounsfield: bool = False  # the training scans were CT in Hounsfield units
    # How far below and above a scan's bulk values still count, in widths of it. None counts all.
    reach: tuple[float, float] | None = None
    bulks: tuple[Bulk, Bulk] | None = None  # the least and the most among the training scans


class Plan(Spec):
    """What a trained network needs its input to be. Stored in the checkpoint."""

    dataset: str
    synthetic: bool = False
    classes: dict[int, str]  # the dataset's label id to its name, in output order
    regions: dict[str, tuple[int, ...]] = {}  # name to ids; if any, they are what is scored
    ignore_label: int | None = None  # marks voxels that take no part in the loss or the scores
    intensity: tuple[Intensity, ...]  # one per image channel
    slice_axis: SliceAxis
    spacing_mm: float | None  # None keeps each scan's own pixels
    slice_spacing_mm: float | None = None  # None keeps each scan's own slices
    anisotropy: float = 1.0  # in 3D, the slice gap over the pixel size on this grid
    resize: Size | None = None
    crop: Size | None = None
    patch_size: PatchSize  # the network's input: (rows, columns), or (slices, rows, columns)
    whole_slices: bool = False
    rare_share: float = 0.0
    class_share: float = 0.0
    context: int = 0
    context_mm: float | None = None
    repeat_channels: int = 1
    # Files without a header: the directions of their axes, such as "SPL", where known.
    headerless_axes: str | None = None
    headerless_windowed: bool = False  # their values are the CT window scaled to [0, 1]
    oriented: bool = True  # False if the training files' anatomical directions are unknown
    cardiac: bool = False  # one structure, with no left and right twins
    in_one_piece: bool = True  # False if dropping stray components would cut training labels
    compact_classes: tuple[int, ...] = ()  # ids of those whose stray components are dropped

    def recipe(self) -> dict[str, Any]:
        """What has a say in a network's weights: neither the dataset's name, nor what only
        checks and filters predictions."""
        idle: dict[str, Any] = dict.fromkeys(("dataset", "in_one_piece", "compact_classes"), True)
        recipe = self.model_dump(mode="json", exclude=idle | {"intensity": {"__all__": {"bulks"}}})
        return recipe | {"classes": list(self.classes.items())}  # their order matters

    def ensemble_conflict(self, other: Plan) -> str | None:
        """The first thing that keeps two networks' outputs from being averaged."""
        if len(self.intensity) != len(other.intensity):
            return "channels"
        shared = ("classes", "regions", "slice_axis", "headerless_axes", "oriented")
        # As text, because the order of the classes matters.
        return next((k for k in shared if repr(getattr(self, k)) != repr(getattr(other, k))), None)

    def context_step(self, gap_mm: float | None) -> int:
        """How many slices apart a network's neighbouring slices lie, in a scan with this gap."""
        if not (self.context_mm and gap_mm):
            return 1
        return max(round(self.context_mm / (self.slice_spacing_mm or gap_mm)), 1)

    @property
    def spatial_dims(self) -> int:
        return len(self.patch_size)

    @property
    def patch(self) -> tuple[int, int, int]:
        """(slices, rows, columns), where 2D is one slice deep."""
        slices, rows, columns = (1, *self.patch_size)[-3:]
        return slices, rows, columns

    @property
    def patch_text(self) -> str:
        return " x ".join(map(str, self.patch_size))

    @property
    def grid_text(self) -> str:
        """What is done to the slices."""
        if self.resize:
            grid = "resized to {} x {}".format(*self.resize)
        else:
            grid = f"at {self.spacing_mm:g} mm" if self.spacing_mm else "at their own pixel size"
        gap = f", {self.slice_spacing_mm:g} mm apart" if self.slice_spacing_mm else ""
        crop = ", cropped or padded to {} x {}".format(*self.crop) if self.crop else ""
        return grid + gap + crop

    @property
    def intensity_text(self) -> str:
        return ", ".join(
            "window {:g} to {:g}".format(*one.window_hu) if one.window_hu else one.method
            for one in self.intensity
        )

    @property
    def input_text(self) -> str:
        """For a paper's methods."""
        context = f", each with its {2 * self.context} neighbours" if self.context else ""
        if self.context_mm:
            context += f" about {self.context_mm:.2g} mm apart"
        return (
            f"patches of {self.patch_text} from {self.slice_axis} slices {self.grid_text}{context} "
            f"(intensity: {self.intensity_text})"
        )

    @property
    def needs_spacing(self) -> bool:
        """Whether anything is measured in millimetres."""
        return bool(self.spacing_mm or self.slice_spacing_mm or self.context_mm)

    @property
    def in_channels(self) -> int:
        return len(self.intensity) * (2 * self.context + 1) * self.repeat_channels

    @property
    def filters_components(self) -> bool:
        """Whether predictions keep one component of all classes together, by default."""
        return self.cardiac and self.in_one_piece

    @property
    def lone_ventricle(self) -> bool:
        return self.cardiac and len(self.classes) == 1

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.values())

    @property
    def scored_names(self) -> list[str]:
        return list(self.regions) or self.class_names

    @property
    def region_indices(self) -> list[list[int]]:
        """For each region, the outputs whose probabilities add up to it. Output 0 is background."""
        outputs = [0, *self.classes]
        return [[outputs.index(label) for label in ids] for ids in self.regions.values()]
