import numpy as np
import pytest
from matplotlib.text import Text

from segexp.reporting.plots import run as run_figures
from segexp.reporting.plots.confusion import confusion_matrices
from segexp.reporting.plots.style import save_figure, wrapped

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def texts(figure):
    return {text.get_text().lstrip("\N{ZERO WIDTH SPACE}") for text in figure.findobj(Text)}


def test_names_that_the_font_lacks_are_numbered_with_a_key(tmp_path):
    figure = confusion_matrices({"skip=残差": np.eye(4)}, ["肝臓", "печень", "脾臓"])
    save_figure(figure, tmp_path / "confusion")
    key = (tmp_path / "confusion.key.txt").read_text("utf-8").strip(".\n")
    numbers = {name: number for number, name in (entry.split(" is ") for entry in key.split("; "))}
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == ["background", numbers["肝臓"], "печень", numbers["脾臓"]]
    assert f"skip={numbers['残差']}" in texts(figure)


def test_every_class_has_a_legend_entry(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(
        run_figures, "save_figure", lambda *given: (saved.append(given[0]), save_figure(*given))
    )
    row = {"step": 1, "loss": 1.0, "val_mean_dice": 0.5}
    row |= {f"val_dice_{name}": 0.5 for name in ("_u", "肝臓", "$x$")}
    run_figures.draw_curves(tmp_path, [row], "")
    assert texts(saved[0].axes[1].get_legend()) >= {"_u", "[1]", r"\$x\$"}
    assert (tmp_path / "curves.key.txt").read_text("utf-8") == "[1] is 肝臓.\n"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("downsampling=conv", ["downsampling=conv"]),
        ("Ours, k = 3", ["Ours, k = 3"]),
        ("downsampling=conv_channel", ["downsampling=", "conv_channel"]),
        ("skip=repeat,init=orthogonal", ["skip=repeat,", "init=orthogonal"]),
    ],
)
def test_a_long_name_breaks_between_words(name, lines):
    assert wrapped(name, 20).splitlines() == lines
