"""Label maps drawn over their scans. Made with Pillow, which takes milliseconds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from segexp.data.labels import IGNORED
from segexp.files import replacing, write_text
from segexp.reporting.plots.colours import MUTED, class_colour
from segexp.reporting.plots.names import FONT_FILE, Key, key_file

Tile = tuple[str, Image.Image]  # a caption and its picture

_TILE = 224
_LINE = 20
_MARGIN = 5
_FILL = 0.22
_PALETTE = np.array(
    [ImageColor.getrgb(MUTED if index == IGNORED else class_colour(index)) for index in range(256)]
)


def overlay(image: np.ndarray, labels: np.ndarray, size: int = _TILE) -> Image.Image:
    """One slice, with each class tinted and outlined, fitted into a square.

    `image` is (rows, columns), or (rows, columns, 3) for a colour picture.
    """
    scale = size / max(labels.shape)
    fitted = (max(round(labels.shape[1] * scale), 1), max(round(labels.shape[0] * scale), 1))
    low, high = np.percentile(image, (1, 99.5))
    if low < -500:  # CT, where air and bone would leave soft tissue one grey
        low, high = -160, 240
    shades = (255 * np.clip((image - low) / (high - low or 1), 0, 1)).astype(np.uint8)
    scan = Image.fromarray(shades).resize(fitted, Image.Resampling.BILINEAR).convert("RGB")
    labels = np.asarray(Image.fromarray(labels).resize(fitted, Image.Resampling.NEAREST))
    inner = np.all([np.roll(labels, s, axis) == labels for s in (1, -1) for axis in (0, 1)], axis=0)
    opacity = np.where(inner, _FILL, 1.0)[..., None] * (labels > 0)[..., None]
    blended = np.asarray(scan) * (1 - opacity) + _PALETTE[labels] * opacity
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


def sheet(rows: Sequence[Sequence[Tile]], title: str, class_names: Sequence[str]) -> Image.Image:
    """Captioned tiles in rows, under a title and above a legend that leaves out empty names.

    Text that the font lacks is numbered, and `save_image` writes the key beside the picture.
    """
    font, key = ImageFont.truetype(FONT_FILE, 13), Key()
    width = max(3, *map(len, rows)) * _TILE

    def lines(text: str, room: int) -> list[str]:
        return _wrapped(key.numbered(" ".join(text.split())), font, room - 2 * _MARGIN)

    heading = lines(title, width)
    named = {i: " ".join(lines(name, width)) for i, name in enumerate(class_names, start=1) if name}
    places = _legend_places(list(named.values()), font, width)
    top_of_tiles = len(heading) * _LINE + _MARGIN
    top_of_legend = top_of_tiles + len(rows) * _TILE + _MARGIN
    legend_height = places[-1][1] + _LINE if places else 0
    page = Image.new("RGB", (width, top_of_legend + legend_height))
    pen = ImageDraw.Draw(page)
    pen.text((_MARGIN, _MARGIN), "\n".join(heading), font=font)
    for row, tiles in enumerate(rows):
        for column, (caption, tile) in enumerate(tiles):
            left, top = column * _TILE, top_of_tiles + row * _TILE
            page.paste(tile, (left + (_TILE - tile.width) // 2, top + (_TILE - tile.height) // 2))
            text = "\n".join(lines(caption, _TILE))
            pen.text(
                (left + _MARGIN, top + 3), text, font=font, stroke_width=2, stroke_fill="black"
            )
    for (index, name), (x, y) in zip(named.items(), places, strict=True):
        pen.text((x, top_of_legend + y), name, class_colour(index), font)
    page.info["key"] = key.sentence()
    return page


def comparison(
    image: np.ndarray,
    label_stacks: Mapping[str, np.ndarray],
    title: str,
    class_names: Sequence[str],
    slices: Sequence[int] = (),
) -> Image.Image:
    """The same slices under several label maps, a row each. `slices` are their numbers."""
    view = around_structures(*label_stacks.values())
    places = [f", slice {index}" for index in slices] or [""] * len(image)
    rows = [
        [
            (name + place, overlay(*pair))
            for place, *pair in zip(places, image[view], labels[view], strict=True)
        ]
        for name, labels in label_stacks.items()
    ]
    return sheet(rows, title, class_names)


def save_image(image: Image.Image, path: Path) -> None:
    with replacing(path, durable=False) as scratch:
        image.save(scratch, compress_level=2)
    if key := image.info.get("key"):
        write_text(key_file(path), key.encode(errors="replace").decode() + "\n")


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    """Lines break at a space, or anywhere in a name that is too long for one."""
    lines = [""]
    for word in text.split():
        joined = f"{lines[-1]} {word}".lstrip()
        if font.getlength(joined) <= width:
            lines[-1] = joined
            continue
        if lines[-1]:
            lines.append("")
        for character in word:
            if font.getlength(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def _legend_places(
    names: Sequence[str], font: ImageFont.FreeTypeFont, width: int
) -> list[tuple[int, int]]:
    places, x, y = [], _MARGIN, 0
    for name in names:
        length = round(font.getlength(name)) + 18
        if x > _MARGIN and x + length > width:
            x, y = _MARGIN, y + _LINE
        places.append((x, y))
        x += length
    return places
