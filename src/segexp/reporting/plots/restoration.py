"""What masked pretraining was shown, and what it made of it."""

from pathlib import Path

import numpy as np

from segexp.reporting.plots.style import new_figure, save_figure, styled

PATCHES_DRAWN = 6


@styled
def draw_restoration(
    folder: Path, images: np.ndarray, hidden: np.ndarray, restored: np.ndarray, note: str
) -> None:
    """All three are (patches, rows, columns), or (patches, slices, rows, columns)."""
    subject = "Patches"
    if images.ndim == 4:
        subject, middle = "Middle slices of patches", images.shape[1] // 2
        images, hidden, restored = images[:, middle], hidden[:, middle], restored[:, middle]
    rows = {
        "Scan": images,
        "Shown": np.where(hidden, np.nan, images),
        "Restored": np.where(hidden, restored, images),
    }
    columns = len(images)
    figure, panels = new_figure(len(rows), columns, height_inches=3.9)
    for row, (label, patches) in enumerate(rows.items()):
        for column in range(columns):
            axes = panels[row * columns + column]
            low, high = np.percentile(images[column], (1, 99.5))
            axes.imshow(patches[column], cmap="gray", vmin=low, vmax=high)
            axes.set(xticks=[], yticks=[], ylabel="" if column else label, frame_on=False)
    figure.suptitle(f"{note}{subject} of the training scans", fontsize=9)
    save_figure(figure, folder / "restored", ("png",))
