"""Label maps drawn over their scans. Made with Pillow, which takes milliseconds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from segexp.files import replacing

# Okabe and Ito's colours, then Paul Tol's: all can be told apart without full colour vision.
_COLOURS = (
    *("#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#D55E00", "#0072B2"),
    *("#FFFFFF", "#AA4499", "#99DDFF", "#999933", "#EE8866", "#44BB99"),
)
_TILE = 224
_BAND = 24
_FILL = 0.22


def overlay(image: np.ndarray, labels: np.ndarray, size: int = _TILE) -> Image.Image:
    """One slice in grey, with each class tinted and outlined, fitted into a square."""
    scale = size / max(image.shape)
    fitted = (max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1))
    low, high = np.percentile(image, (1, 99.5))
    if low < -500:  # CT, where air and bone would leave soft tissue one grey
        low, high = -160, 240
    grey = (255 * np.clip((image - low) / (high - low or 1), 0, 1)).astype(np.uint8)
    grey = np.asarray(Image.fromarray(grey).resize(fitted, Image.Resampling.BILINEAR))
    labels = np.asarray(Image.fromarray(labels).resize(fitted, Image.Resampling.NEAREST))
    inner = np.all([np.roll(labels, s, axis) == labels for s in (1, -1) for axis in (0, 1)], axis=0)
    opacity = np.where(inner, _FILL, 1.0)[..., None] * (labels > 0)[..., None]
    palette = np.array(
        [ImageColor.getrgb(_colour(index)) for index in range(int(labels.max()) + 1)]
    )
    blended = grey[..., None] * (1 - opacity) + palette[labels] * opacity
    return Image.fromarray(blended.astype(np.uint8))


def around_structures(*label_stacks: np.ndarray) -> tuple[slice, ...]:
    """Index (slices, rows, columns) with this to zoom in on all that is labelled."""
    labelled = np.any([stack.any(axis=0) for stack in label_stacks], axis=0)
    if not labelled.any():
        return (slice(None),)
    ends = np.array([np.flatnonzero(labelled.any(axis))[[0, -1]] for axis in (1, 0)])
    reach = round(0.7 * np.ptp(ends, axis=1).max()) + 4
    centres = ends.sum(axis=1) // 2
    return (slice(None), *(slice(max(centre - reach, 0), centre + reach) for centre in centres))


def sheet(
    rows: Sequence[Sequence[tuple[str, Image.Image]]], title: str, class_names: Sequence[str]
) -> Image.Image:
    """Captioned tiles in rows, under a title and above a legend."""
    font = ImageFont.load_default(14)
    width = max(3, *map(len, rows)) * _TILE
    legend = _legend_places(class_names, font, width)
    top_of_legend = _BAND + len(rows) * _TILE
    page = Image.new("RGB", (width, top_of_legend + max(y for _, y in legend.values()) + _BAND))
    pen = ImageDraw.Draw(page)
    pen.text((6, 4), title, font=font)
    for row, tiles in enumerate(rows):
        for column, (caption, tile) in enumerate(tiles):
            left, top = column * _TILE, _BAND + row * _TILE
            page.paste(tile, (left + (_TILE - tile.width) // 2, top + (_TILE - tile.height) // 2))
            pen.text((left + 5, top + 3), caption, font=font, stroke_width=2, stroke_fill="black")
    for index, (name, (x, y)) in enumerate(legend.items(), start=1):
        pen.text((x, top_of_legend + y), name, _colour(index), font)
    return page


def comparison(
    image: np.ndarray,
    label_stacks: Mapping[str, np.ndarray],
    title: str,
    class_names: Sequence[str],
) -> Image.Image:
    """The same slices under several label maps, a row each."""
    view = around_structures(*label_stacks.values())
    rows = [
        [(name, overlay(*pair)) for pair in zip(image[view], labels[view], strict=True)]
        for name, labels in label_stacks.items()
    ]
    return sheet(rows, title, class_names)


def save_image(image: Image.Image, path: Path) -> None:
    with replacing(path, durable=False) as scratch:
        image.save(scratch, compress_level=2)


def _colour(class_index: int) -> str:
    return _COLOURS[(class_index - 1) % len(_COLOURS)]


def _legend_places(
    names: Sequence[str], font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int
) -> dict[str, tuple[int, int]]:
    places, x, y = {}, 6, 4
    for name in names:
        length = round(font.getlength(name)) + 18
        if x + length > width:
            x, y = 6, y + _BAND - 4
        places[name] = (x, y)
        x += length
    return places
