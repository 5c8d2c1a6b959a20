"""Sheets of small pictures. Pillow draws hundreds in the time that matplotlib takes for one."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from segexp.analysis.disagreement import Exhibit
from segexp.analysis.spectra import FeatureMaps, box_response, frequency_response, mean_response
from segexp.models.anatomy import Layer
from segexp.reporting.plots.colours import INK
from segexp.reporting.plots.overlays import around_structures, overlay, sheet

SPECTRUM_DECIBELS = 60
KERNELS_A_ROW, MOST_KERNELS = 14, 140
_MAP_SIDE, _RESPONSE_SIDE, _GAP = 124, 49, 3
_LEFT, _TOP = 58, 22  # room for headings


def feature_sheet(features: FeatureMaps) -> Image.Image:
    """Feature maps above their spectra, each on a scale of its own."""
    maps = [_tile(_stretched(values), "gray", _MAP_SIDE) for values in features.maps]
    spectra = [_tile(_decibels(values), "magma", _MAP_SIDE) for values in features.spectra]
    return _grid([maps, spectra], columns=4)


def response_sheet(layers: Sequence[Layer]) -> Image.Image:
    """A row per layer: the box filter, all its kernels together, and its strongest ones."""
    rows = []
    for layer in layers:
        weight = layer.in_plane_kernels
        strongest = frequency_response(_strongest(weight, KERNELS_A_ROW))
        rows.append([box_response(weight.shape[2:]), mean_response(weight), *strongest])
    return _responses(rows, [layer.label for layer in layers], ["box", "all", "strongest kernels"])


def kernel_sheet(layer: Layer) -> Image.Image:
    """One layer's kernels, strongest first, with the box filter at the start of every row."""
    weight, width = layer.in_plane_kernels, KERNELS_A_ROW + 1
    responses = frequency_response(_strongest(weight, MOST_KERNELS))
    starts = range(0, len(responses), width)
    rows = [[box_response(weight.shape[2:]), *responses[i : i + width]] for i in starts]
    return _responses(rows, [layer.label], ["box", "kernels"])


def gallery(exhibits: Sequence[Exhibit], title: str, classes: Sequence[str]) -> Image.Image:
    """A column per slice: the reference above the two predictions."""
    columns = []
    for exhibit in exhibits:
        view = around_structures(*exhibit.labels.values())
        captions = (f"{exhibit.case}, slice {exhibit.index}", "run A", "run B")
        tiles = (overlay(exhibit.image[view][0], one[view][0]) for one in exhibit.labels.values())
        columns.append(list(zip(captions, tiles, strict=True)))
    return sheet(list(zip(*columns, strict=True)), title, classes)


def _strongest(weight: Tensor, count: int) -> Tensor:
    kernels = weight.detach().flatten(0, 1)
    return kernels[kernels.square().sum((1, 2)).topk(min(count, len(kernels))).indices]


def _responses(
    rows: Sequence[Sequence[np.ndarray]], row_headings: Sequence[str], headings: Sequence[str]
) -> Image.Image:
    tiles = [[_tile(r / (r.max() or 1), "magma", _RESPONSE_SIDE) for r in row] for row in rows]
    grid = _grid(tiles, columns=KERNELS_A_ROW + 2)
    page = Image.new("RGB", (_LEFT + grid.width, _TOP + grid.height), "white")
    page.paste(grid, (_LEFT, _TOP))
    pen, font, pitch = ImageDraw.Draw(page), ImageFont.load_default(14), _RESPONSE_SIDE + _GAP
    for place, (heading, row_heading) in enumerate(
        zip_longest(headings, row_headings, fillvalue="")
    ):
        pen.text((_LEFT + place * pitch + 2, 2), heading, INK, font)
        pen.text((_LEFT - 10, _TOP + (place + 0.5) * pitch), row_heading, INK, font, "rm")
    return page


def _grid(rows: Sequence[Sequence[Image.Image]], columns: int) -> Image.Image:
    width, height = (side + _GAP for side in rows[0][0].size)
    page = Image.new("RGB", (columns * width - _GAP, len(rows) * height - _GAP), "white")
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            page.paste(tile, (column * width, row * height))
    return page


def _tile(shares: np.ndarray, colours: str, width: int) -> Image.Image:
    """Small maps keep their square pixels; large ones are averaged down."""
    image = Image.fromarray(colormaps[colours](np.nan_to_num(shares), bytes=True)[..., :3])
    method = Image.Resampling.BOX if image.width > width else Image.Resampling.NEAREST
    return image.resize((width, max(round(width * image.height / image.width), 1)), method)


def _stretched(values: np.ndarray) -> np.ndarray:
    low, high = np.percentile(values, (0.5, 99.5))
    return (values - low) / (high - low or 1)


def _decibels(magnitudes: np.ndarray) -> np.ndarray:
    shares = np.maximum(magnitudes / (magnitudes.max() or 1), 1e-12)
    return 1 + 20 * np.log10(shares) / SPECTRUM_DECIBELS
