"""What a dataset must tell segexp. A reader for your own layout subclasses `Reader`."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.data.scans import read_image, read_labels
from segexp.errors import Problems, UserError
from segexp.specs.data import DataSpec, SliceAxis
from segexp.volumes.volume import Volume, aligned_to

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


@dataclass(frozen=True)
class NamedSplit:
    """A published split. With no validation set, folds are cut from its training patients."""

    patients: Sequence[str]  # all but the test patients
    val_folds: Sequence[Sequence[str]] = ()
    test: Sequence[str] = ()


@dataclass
class Reader:
    """Implement `find_cases`, and set whichever attributes the dataset fixes."""

    spec: DataSpec
    problems: list[str] = field(default_factory=list)  # append, so all are listed in one pass

    def __post_init__(self) -> None:
        self.label_names: dict[int, str] | None = None  # None takes the ids found in the files
        self.regions: Mapping[str, Sequence[int]] = {}  # names for sets of ids, which may overlap
        self.ignore_label: int | None = None  # the id of voxels that nobody annotated
        self.name: str | None = None  # None takes `data.name`
        self.default_classes: Sequence[str] | None = None  # None takes them all
        self.modalities: Sequence[str] | None = None  # "ct" or another name, per channel
        self.slice_axis: SliceAxis | None = None
        self.window_hu: tuple[float, float] | None = None
        self.named_splits: Mapping[str, NamedSplit] = {}
        self.default_split = "kfold"
        self.default_steps = 3000
        self.headerless_axes: str | None = None
        self.plan_facts: dict[str, Any] = {}  # fields of `Plan`, such as `cardiac`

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
        return image, aligned_to(read_labels(case.label, self.headerless_axes), image)

    def review(self, surveys: Mapping[Case, "Survey"]) -> None:
        """A chance to check, or learn from, what the files turned out to hold."""

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Add what goes wrong in the block to `problems`, and carry on after it."""
        try:
            yield
        except UserError as error:
            self.problems += error.args[0] if isinstance(error, Problems) else [str(error)]
        except OSError as error:
            self.problems.append(f"Cannot read {error.filename}: {error.strerror}.")


def keyword(text: str) -> str:
    """A word that someone typed, without its case, quotes, full stop or full-width forms."""
    return unicodedata.normalize("NFKC", text).strip().strip("\"'.").lower()


def find_folder(root: Path, *relative_paths: str) -> Path | None:
    return next((root / path for path in relative_paths if (root / path).is_dir()), None)
