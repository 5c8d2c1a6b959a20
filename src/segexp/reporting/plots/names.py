"""Users' names in figures. What the font cannot draw is numbered, and a key spells it out."""

from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

# Found without importing matplotlib, which overlays do not need.
_MATPLOTLIB = Path(str(getattr(find_spec("matplotlib"), "origin", ""))).parent
FONT_FILE = _MATPLOTLIB / "mpl-data/fonts/ttf/DejaVuSans.ttf"


class Key:
    """The numbers that stand for text in one figure."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def numbered(self, text: str) -> str:
        """`skip=残差` becomes `skip=[1]`. Text that can be drawn stays as it is."""
        parts = []
        for drawable, characters in groupby(text, _can_draw):
            part = "".join(characters)
            if not drawable:
                part = f"[{self._numbers.setdefault(part, len(self._numbers) + 1)}]"
            parts.append(part)
        return "".join(parts)

    def sentence(self) -> str:
        """Empty if nothing was numbered."""
        entries = [f"[{number}] is {text}" for text, number in self._numbers.items()]
        return f"{'; '.join(entries)}." if entries else ""


def key_file(figure: Path) -> Path:
    """Where the key of a saved figure lies, if it has one."""
    return figure.with_suffix(".key.txt")


def _can_draw(character: str) -> bool:
    return character.isascii() or ord(character) in _code_points()


@cache
def _code_points() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(FONT_FILE)).get_charmap())
