"""ImageNet-style class folders, read one image at a time."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from segexp.data.readers.base import find_folder
from segexp.data.scans import in_threads
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.files import digest, file_error

CROP_DRAWS = 5

_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")  # told by content: ImageNet has a PNG as .JPEG
_WIDEST_CROP = 4 / 3
_CENTRE_CROP = 0.875
_HOW_TO_SORT = (
    "Move each image into a folder named after its class, as in train/. With Kaggle's "
    "LOC_val_solution.csv, run this inside that folder:\n"
    "  tail -n +2 LOC_val_solution.csv | while IFS=', ' read -r image class rest; "
    'do mkdir -p "$class" && mv "$image.JPEG" "$class"; done'
)


@dataclass(frozen=True)
class Photos:
    """One split's files, in arrays: a million Python strings would be copied into each worker."""

    folder: Path
    names: np.ndarray  # bytes, relative to the folder
    labels: np.ndarray
    digest: str  # of names and sizes; reading 140 GB to find a run's folder would take too long

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self.names[index])

    def usual_side(self) -> int:
        return int(np.median(self.sampled_sizes().min(axis=1)))

    def sampled_sizes(self) -> np.ndarray:
        """The widths and heights of a few images."""
        sizes = []
        for index in np.linspace(0, len(self) - 1, 32, dtype=int):
            with _opened(self.path(index)) as image:
                sizes.append(image.size)
        return np.array(sizes)


@dataclass(frozen=True)
class PhotoSet:
    classes: list[str]
    train: Photos
    val: Photos


def find_photos(root: Path) -> PhotoSet:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    train = find_folder(root, "train", "Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/train")
    val = train and find_folder(train.parent, "val", "validation")
    if not (train and val):
        raise UserError(f"{root} needs train/CLASS/ and val/CLASS/ folders of images.")
    try:
        classes, val_classes = _class_folders(train), _class_folders(val)
        if len(classes) < 2:
            raise UserError(f"{train} needs a folder of images for each class, and at least two.")
        if not set(val_classes) & set(classes):
            raise UserError(f"{val} has no class folders. {_HOW_TO_SORT}")
        if unknown := sorted(set(val_classes) - set(classes)):
            raise UserError(f"{val} has classes that {train} lacks: {listing(unknown)}.")
        return PhotoSet(classes, _index(train, classes, classes), _index(val, val_classes, classes))
    except OSError as error:
        raise file_error("read", error.filename or root, error) from error


def random_crop(path: Path, size: int, smallest_share: float, draws: np.ndarray) -> np.ndarray:
    """A crop of random area, shape and place, mirrored half the time. `draws` lie in [0, 1)."""
    image = decode(path, size / math.sqrt(_share(smallest_share, draws)))
    crop = _cut(image, size, random_box(np.array(image.size), smallest_share, draws))
    return crop[:, ::-1] if draws[-1] < 0.5 else crop


def centre_crop(path: Path, size: int) -> np.ndarray:
    image = decode(path, size / _CENTRE_CROP)
    return _cut(image, size, _box(np.array(image.size), _CENTRE_CROP * min(image.size), 0.5))


def random_box(whole: np.ndarray, smallest_share: float, draws: np.ndarray) -> np.ndarray:
    """Left, top, right and bottom in this width and height. A second axis is for many images."""
    side = np.sqrt(_share(smallest_share, draws) * whole[0] * whole[1])
    stretch = _WIDEST_CROP ** (draws[1] - 0.5)
    extent = np.array([side * stretch, side / stretch])
    return _box(whole, extent * np.minimum((whole / extent).min(axis=0), 1), draws[2:4])


def _share(smallest_share: float, draws: np.ndarray) -> np.ndarray:
    return smallest_share + (1 - smallest_share) * draws[0]


def _box(whole: np.ndarray, extent: np.ndarray | float, place: np.ndarray | float) -> np.ndarray:
    start = np.maximum(whole - extent, 0) * place
    return np.concatenate([start, np.minimum(start + extent, whole)])


def _cut(image: Image.Image, size: int, box: np.ndarray) -> np.ndarray:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, tuple(box.tolist())))


def decode(path: Path, least_side: float) -> Image.Image:
    """Upright and in RGB. A large JPEG is decoded at a fraction of its size, which is faster."""
    with _opened(path) as image:
        image.draft(None, (math.ceil(least_side),) * 2)
        image.load()
        with suppress(Exception):  # broken EXIF raises errors of many kinds over sound pixels
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Hundreds of ImageNet's files have damaged EXIF data, and sound pixels.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(" '")[0]
        raise UserError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error


def _class_folders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not e.name.startswith((".", "__")))


def _index(folder: Path, present: list[str], classes: list[str]) -> Photos:
    def one_class(name: str) -> tuple[np.ndarray, str]:
        files = sorted(_image_files(folder, name))
        if not files:
            raise UserError(f"{folder / name} holds no images.")
        return np.array([os.fsencode(file) for file, _ in files]), digest(files)

    names, digests = zip(*in_threads(one_class, present), strict=True)
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.repeat([label_of[name] for name in present], list(map(len, names)))
    return Photos(folder, np.concatenate(names), labels, digest(digests))


def _image_files(root: Path, folder: str) -> Iterator[tuple[str, int]]:
    with os.scandir(root / folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _image_files(root, f"{folder}/{entry.name}")
            elif entry.name.lower().endswith(_SUFFIXES):
                if not (size := entry.stat().st_size):
                    raise UserError(f"{entry.path} is empty. Replace or remove it.")
                yield f"{folder}/{entry.name}", size
