"""What masked pretraining was shown, and what it made of it."""

from pathlib import Path

import numpy as np

from segexp.reporting.plots.style import new_figure, save_figure, styled

_COLUMNS = 6


@styled
def draw_restoration(
    folder: Path, images: np.ndarray, hidden: np.ndarray, restored: np.ndarray, note: str
) -> None:
    """All three are (patches, rows, columns)."""
    rows = {
        "Scan": images,
        "Shown": np.where(hidden, np.nan, images),
        "Restored": np.where(hidden, restored, images),
    }
    columns = min(len(images), _COLUMNS)
    figure, panels = new_figure(len(rows), columns, height_inches=3.9)
    for row, (label, patches) in enumerate(rows.items()):
        for column in range(columns):
            axes = panels[row * columns + column]
            low, high = np.percentile(images[column], (1, 99.5))
            axes.imshow(patches[column], cmap="gray", vmin=low, vmax=high)
            axes.set(xticks=[], yticks=[], ylabel="" if column else label, frame_on=False)
    figure.suptitle(f"{note}Patches of the training scans", fontsize=9)
    save_figure(figure, folder / "restored", ("png",))
