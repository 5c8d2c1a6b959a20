"""Synthetic pictures of shapes in ImageNet's layout, so that `pretrain` runs without a download."""

from pathlib import Path

import numpy as np
from PIL import Image

from segexp.data.survey import generated_once
from segexp.seeds import random_stream

_SIDE = 48
# Each says which points (x, y) lie inside a shape of radius 1.
_SHAPES = {
    "bar": lambda x, y: (abs(x) < 1) & (abs(y) < 0.25),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.25) & (np.hypot(x, y) < 1),
    "disc": lambda x, y: np.hypot(x, y) < 0.9,
    "dots": lambda x, y: np.hypot(abs(x) - 0.5, abs(y) - 0.5) < 0.28,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.75,
    "stripes": lambda x, y: (np.sin(10 * x) > 0) & (np.hypot(x, y) < 1),
    "triangle": lambda x, y: (y > -0.5) & (y < 1 - 1.73 * abs(x)),
}


def generated_shapes() -> Path:
    return generated_once("shapes", Path(__file__), write_shapes)


def write_shapes(root: Path, train_per_class: int = 64, val_per_class: int = 16) -> None:
    for split, count in (("train", train_per_class), ("val", val_per_class)):
        for shape in _SHAPES:
            (folder := root / split / shape).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                rng = random_stream(0, "shapes", f"{split}/{shape}/{number}")
                Image.fromarray(_picture(shape, rng)).save(folder / f"{number:03d}.png")


def _picture(shape: str, rng: np.random.Generator) -> np.ndarray:
    rows, columns = np.indices((_SIDE, _SIDE)) / _SIDE - rng.uniform(0.42, 0.58, (2, 1, 1))
    points = (columns + 1j * rows) * np.exp(2j * np.pi * rng.random()) / rng.uniform(0.22, 0.36)
    inside = _SHAPES[shape](points.real, points.imag)[..., None]
    colours = np.where(inside, rng.uniform(130, 255, 3), rng.uniform(0, 110, 3))
    return rng.normal(colours, 12).clip(0, 255).astype(np.uint8)
