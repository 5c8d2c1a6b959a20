"""What a dataset must tell segexp. A reader for your own layout subclasses `Reader`."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from segexp.data.labels import LabelScheme
from segexp.data.scans import read_image, read_labels
from segexp.errors import Problems, UserError
from segexp.files import file_error
from segexp.specs.data import DataSpec, SliceAxis
from segexp.volumes.volume import Volume

if TYPE_CHECKING:
    from segexp.data.survey import Survey


@dataclass(frozen=True)
class Case:
    """One labelled scan."""

    name: str
    patient: str
    images: tuple[Path, ...]  # a file per channel, or one file that holds them all
    label: Path
    held_out: bool = False  # in the dataset's own test set
    group: str | None = None  # the diagnosis, which folds are stratified by
    phase: str | None = None  # "ED" or "ES"
    more_labels: tuple[Path, ...] = ()  # further files that `read` takes labels from


@dataclass(frozen=True)
class NamedSplit:
    """A published split. With no validation set, folds are cut from its training patients."""

    patients: Sequence[str]  # all but the test patients
    val_folds: Sequence[Sequence[str]] = ()
    test: Sequence[str] = ()


@dataclass(frozen=True)
class Description:
    """All that the rest of segexp learns from a reader. `Reader` says what the facts mean."""

    name: str
    cohort: str | None
    labels: LabelScheme  # without classes where the dataset declares none
    default_classes: tuple[str, ...]
    modalities: tuple[str, ...]
    slice_axis: SliceAxis | None
    window_hu: tuple[float, float] | None
    named_splits: Mapping[str, NamedSplit]
    default_split: str
    default_steps: int
    headerless_axes: str | None
    headerless_windowed: bool
    oriented: bool  # the scans' left, right, front and back are known
    cardiac: bool
    synthetic: bool
    notes: tuple[str, ...]

    def with_axes(self, volume: Volume) -> Volume:
        """A bare array's axes may have been inferred only after all cases were read."""
        axes = self.headerless_axes
        if axes is None or volume.has_geometry or volume.source.axes == axes:
            return volume
        stored = volume.reoriented(volume.source.axes)
        return replace(stored, axes=axes, source=replace(volume.source, axes=axes))


def _refuse_old_form(reader: object, *_: object) -> None:
    raise UserError(
        f"{type(reader).__name__} uses plan_facts or __post_init__, which segexp no longer reads. "
        "State facts as attributes, such as `cardiac = True`, in the class or in find_cases."
    )


class Reader:
    """Implement `find_cases`. State what the dataset fixes there, or as class attributes."""

    name: str | None = None  # None takes `data.name`
    cohort: str | None = None  # a public dataset, whose patients have one name in all its copies
    label_names: Mapping[int, str] | None = None  # None takes the ids found in the files
    regions: Mapping[str, Sequence[int]] = {}  # names for sets of ids, which may overlap
    ignore_label: int | None = None  # the id of voxels that nobody annotated
    default_classes: Sequence[str] | None = None  # None takes them all
    modalities: Sequence[str] | None = None  # "ct" or another name, per channel
    slice_axis: SliceAxis | None = None
    window_hu: tuple[float, float] | None = None
    named_splits: Mapping[str, NamedSplit] = {}
    default_split = "kfold"
    default_steps = 4200
    headerless_axes: str | None = None  # the directions of bare arrays' axes, such as "SPL"
    headerless_windowed = False  # they hold `window_hu` as [0, 1], which `read` must undo
    cardiac = False  # one structure, with no left and right twins
    synthetic = False

    plan_facts = property(_refuse_old_form, _refuse_old_form)

    def __init__(self, spec: DataSpec) -> None:
        if hasattr(self, "__post_init__"):
            _refuse_old_form(self)
        self.spec = spec
        self.problems: list[str] = []  # append, so that all are listed in one pass
        self.notes: list[str] = []  # what stops no run, but the user should know

    @property
    def root(self) -> Path:
        if not self.spec.root:
            raise UserError(f"data={self.spec.name} needs data.root=FOLDER, or its entry in .env.")
        root = Path(self.spec.root).expanduser()
        if not root.is_dir():
            raise UserError(f"data.root={root} is not a folder.")
        return root

    def find_cases(self) -> list[Case]:
        raise NotImplementedError

    def read(self, case: Case) -> tuple[Volume, Volume]:
        """The image and its labels, on one grid."""
        image = read_image(case.images, self.headerless_axes)
        return image, read_labels(case.label, self.headerless_axes, like=image)

    def reading_key(self) -> object:
        """Plain values for all that `read` depends on, other than the case and its files."""
        return None

    def review(self, surveys: Mapping[Case, Survey]) -> None:
        """A chance to check, or learn from, what the files turned out to hold."""

    def declared_labels(self) -> LabelScheme:
        ignore = self.spec.ignore_label or self.ignore_label
        return LabelScheme.declared(self.label_names or {}, self.regions, ignore)

    def describe(self, surveys: Mapping[Case, Survey]) -> Description:
        """Called once, after `review`. Nothing that the reader changes later has an effect."""
        have_headers = all(survey.spacing_mm for survey in surveys.values())
        return Description(
            name=self.name or self.spec.name,
            cohort=self.cohort,
            labels=self.declared_labels(),
            default_classes=tuple(self.default_classes or ()),
            modalities=tuple(self.modalities or ()),
            slice_axis=self.slice_axis,
            window_hu=self.window_hu,
            named_splits=dict(self.named_splits),
            default_split=self.default_split,
            default_steps=self.default_steps,
            headerless_axes=self.headerless_axes,
            headerless_windowed=self.headerless_windowed,
            oriented=have_headers or self.headerless_axes is not None,
            cardiac=self.cardiac,
            synthetic=self.synthetic,
            notes=tuple(self.notes),
        )

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Add what goes wrong in the block to `problems`, and carry on after it."""
        try:
            yield
        except UserError as error:
            self.problems += error.args[0] if isinstance(error, Problems) else [str(error)]
        except OSError as error:
            self.problems.append(
                str(file_error("read", error.filename or self.spec.root or self.spec.name, error))
            )


def keyword(text: str) -> str:
    """A word that someone typed, without its case, quotes, full stop or full-width forms."""
    return unicodedata.normalize("NFKC", text).strip().strip("\"'.").lower()


def find_folder(root: Path, *relative_paths: str) -> Path | None:
    return next((root / path for path in relative_paths if (root / path).is_dir()), None)
