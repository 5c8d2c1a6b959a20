"""PNG, JPEG, TIFF, BMP and GIF, through Pillow. They have no geometry; results are PNG."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from segexp.errors import UserError
from segexp.volumes import limits
from segexp.volumes.segments import FIRST_UNNUMBERED
from segexp.volumes.volume import PLANES, Source, Volume

SUFFIXES = dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif"), ".png")
MAX_PIXELS = 2**26

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF")
_GREY_MODES = ("L", "I", "I;16", "I;16L", "I;16B", "F")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_COLOURS = 64
_DEEP = re.compile(";16[BLN]")  # in the name of the mode that is decoded
_LEAST_DEEP_LEVELS = 64
_JPEG_TINT = 8
_DESCRIPTION_TAG = 270


def read_image(path: Path) -> Volume:
    """Grey gives one channel and colour three. A TIFF's or GIF's pages are slices."""
    with _opened(path) as picture:
        mode = _plain_mode(picture)
        return picture_volume(
            path, _stacked([_pixels(page, mode) for page in _pages(path, picture)])
        )


def read_labels(path: Path) -> Volume:
    """Grey values are ids, and white is 255 in a 1-bit mask too. Colours are named segments."""
    with _opened(path) as picture:
        mode = "P" if picture.mode == "P" and not _is_stack(picture) else _plain_mode(picture)
        pixels = _stacked([_pixels(_on_black(page), mode) for page in _pages(path, picture)])
        palette = np.array(picture.getpalette() or (), np.uint8).reshape(-1, 3)
        is_lossy = picture.format == "JPEG"
    if pixels.ndim == 4 and not _is_grey(pixels, is_lossy):
        return _by_colour(path, pixels)
    volume = picture_volume(path, pixels[..., 1] if pixels.ndim == 4 else pixels)
    volume = replace(volume, source=replace(volume.source, lossy=is_lossy))
    return _by_palette(volume, palette) if mode == "P" else volume


def write(path: Path, stored: np.ndarray, source: Source, note: str) -> None:
    """PNG holds no fractions, so values from 0 to 1 are scaled to 16 bits."""
    if stored.dtype.kind == "f":
        stored = np.rint(stored * np.float32(65535)).astype(np.uint16)
    first, *others = map(Image.fromarray, stored.reshape(-1, *stored.shape[-2:]))
    if others:
        options = {"compression": "tiff_adobe_deflate", "description": note}
        first.save(path, "TIFF", save_all=True, append_images=others, **options)
    else:
        text = PngImagePlugin.PngInfo()
        text.add_text("Description", note)
        first.save(path, "PNG", pnginfo=text)


def read_note(path: Path) -> str:
    with _opened(path) as picture:
        tags = getattr(picture, "tag_v2", {})
        return picture.info.get("Description") or tags.get(_DESCRIPTION_TAG, "")


def has_colour(path: Path) -> bool:
    """From the header alone, so grey that was saved as RGB counts as colour."""
    with suppress(UserError), limits.naming_failures(path), _opened(path) as picture:
        return _plain_mode(picture) == "RGB"
    return False  # the fault is reported when the picture is read


def size_of(path: Path) -> tuple[int, int]:
    with limits.naming_failures(path), _opened(path) as picture:
        return picture.size


def colour_name(rgb: Iterable[int]) -> str:
    return f"rgb_{bytes(rgb).hex()}"


def has_palette_or_colour(path: Path) -> bool:
    with limits.naming_failures(path), _opened(path) as picture:
        return picture.mode == "P" or _plain_mode(picture) == "RGB"


def has_pages(path: Path) -> bool:
    with limits.naming_failures(path), _opened(path) as picture:
        return _is_stack(picture)


def with_channels(volume: Volume, count: int) -> Volume:
    """A grey picture as RGB or the reverse, since tools save either as both. Others stay."""
    if volume.source.format != "pictures" or {len(volume.array), count} != {1, 3}:
        return volume
    if count == 3:
        return replace(volume, array=volume.array.repeat(3, axis=0))
    return replace(volume, array=np.tensordot(_LUMA, volume.array, 1).round()[None])


def picture_volume(path: Path, pixels: np.ndarray) -> Volume:
    """From (pages, rows, columns), with colour on a fourth axis."""
    array = np.moveaxis(pixels, -1, 0) if pixels.ndim == 4 else pixels[None]
    shape = array.shape[1:] if len(pixels) > 1 else array.shape[2:]
    source = Source(path, PLANES["axial"], shape, "pictures", slices_first=True)
    return Volume(array, source.axes, None, None, source)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more pixels than the limit of {MAX_PIXELS:,}. Cut it into tiles."
    try:
        picture = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    with picture:
        if picture.width * picture.height > MAX_PIXELS:
            raise UserError(too_large)
        limits.check_size(path, (getattr(picture, "n_frames", 1), picture.height, picture.width))
        yield picture


def _is_stack(picture: Image.Image) -> bool:
    # A camera's JPEG may hold a preview as a second frame.
    return picture.format in ("TIFF", "GIF") and getattr(picture, "n_frames", 1) > 1


def _pages(path: Path, picture: Image.Image) -> Iterator[Image.Image]:
    size = picture.size
    for index in range(getattr(picture, "n_frames", 1) if _is_stack(picture) else 1):
        picture.seek(index)
        if picture.size != size:
            raise ValueError("its pages differ in size")
        is_deep = picture.mode in ("RGB", "RGBA") and _DEEP.search(
            str(getattr(picture, "tile", ""))
        )
        picture.load()
        if is_deep and np.asarray(picture)[..., :3].max() < _LEAST_DEEP_LEVELS:
            raise UserError(
                f"{path} is 16-bit colour with low values, which Pillow would cut to 8 bits and so "
                "lose. Save it as 16-bit grey, or scaled to 8 bits."
            )
        with suppress(Exception):  # broken EXIF does not spoil the pixels
            ImageOps.exif_transpose(picture, in_place=True)
        yield picture


def _plain_mode(picture: Image.Image) -> str:
    if picture.mode in _GREY_MODES:
        return picture.mode
    return "L" if picture.mode in ("1", "LA") else "RGB"


def _pixels(page: Image.Image, mode: str) -> np.ndarray:
    pixels = np.asarray(page if page.mode == mode else page.convert(mode))
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _stacked(pages: list[np.ndarray]) -> np.ndarray:
    return pages[0][None] if len(pages) == 1 else np.stack(pages)


def _on_black(mask: Image.Image) -> Image.Image:
    """What is transparent is background, and a mask may be drawn in opacity alone."""
    if mask.mode not in ("RGBA", "LA"):
        return mask
    opacity, colours = mask.getchannel("A"), mask.convert("RGB")
    if opacity.getextrema()[0] != 0:
        return colours
    if colours.getbbox() is None:
        return opacity
    return Image.composite(colours, Image.new("RGB", mask.size), opacity.point(bool, "1"))


def _is_grey(pixels: np.ndarray, is_lossy: bool) -> bool:
    red, green, blue = np.moveaxis(pixels, -1, 0)
    if is_lossy:
        return int(np.ptp(pixels, axis=-1).max()) <= _JPEG_TINT
    return np.array_equal(red, green) and np.array_equal(green, blue)


def _by_colour(path: Path, pixels: np.ndarray) -> Volume:
    """Black is the background, and each other colour a segment."""
    sheet = Image.fromarray(pixels.reshape(-1, *pixels.shape[2:]))
    counted = sheet.getcolors(_MOST_COLOURS)
    if counted is None:
        raise UserError(
            f"{path} has more than {_MOST_COLOURS} colours, too many for a mask. Was it resized "
            "with interpolation, or saved as JPEG? Each class needs one exact colour."
        )
    palette = np.array(sorted({(0, 0, 0), *(colour for _, colour in counted)}), np.uint8)
    values = np.array([0, *range(FIRST_UNNUMBERED, FIRST_UNNUMBERED + len(palette) - 1)], np.uint16)
    labels = values[np.searchsorted(_packed(palette), _packed(pixels))]
    names = (frozenset([colour_name(colour)]) for colour in palette[1:])
    segments = dict(zip(values[1:].tolist(), names, strict=True))
    return replace(picture_volume(path, labels), segments=segments)


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.uint32)
    return red << 16 | green << 8 | blue


def _by_palette(volume: Volume, palette: np.ndarray) -> Volume:
    """Black is the background or, in a palette without black, its first entry."""
    used = np.flatnonzero(np.bincount(volume.array.ravel()))
    colours = np.pad(palette, ((0, 256 - len(palette)), (0, 0)))
    if len(np.unique(colours[used], axis=0)) < len(used):  # the indices say more than the colours
        return volume
    if (colours[used] == colours[used, :1]).all():
        return replace(volume, array=colours[:, 0][volume.array])
    ids = np.arange(256, dtype=np.uint8)
    for black in used[~colours[used].any(axis=1)]:
        ids[[0, black]] = black, 0
    segments = {int(ids[i]): frozenset([colour_name(colours[i])]) for i in used}
    segments.pop(0, None)
    return replace(volume, array=ids[volume.array], segments=segments)
