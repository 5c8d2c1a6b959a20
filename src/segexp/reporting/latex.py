"""LaTeX that fits an LNCS column, and in which users' names stay text. Tables need only booktabs.

TeX cannot break a table by itself, so widths are estimated here, a little on the wide side.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

COLUMN_PT = 347  # 122 mm

_GAP_PT = 5
_TEXT_PT = 60  # the least that a column of text is wrapped to
_HEADING_PT = 44  # longer words in a heading are broken
# An em at each font size, in points. Smaller sizes of Computer Modern are drawn wider.
_EM_PT = {9: 9.25, 8: 8.5}
_WIDTHS_EM = {
    character: width_em
    for width_em, characters in {
        0.28: ".,:;!|'[]il",
        0.34: " fj-",
        0.40: "rst()I",
        0.45: "cez",
        0.50: "ago0123456789$*\\^~?{}/↑↓†\N{EN DASH}",
        0.56: "bdhknpquvxyJS",
        0.69: "EFLPZ",
        0.79: "ABCDGHKNOQRTUVXYw+=<>_±≈\N{MINUS SIGN}",
    }.items()
    for character in characters
}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # `\\` would read these as options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "≈": r"$\approx$",
        "†": r"$^\dagger$",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
        "\N{MINUS SIGN}": "$-$",
        "\N{EN DASH}": "--",
    }
)
_PIECES = re.compile(r"[^ ,=_/:]*[ ,=_/:]+|[^ ,=_/:]+")  # a line may break after each


def escaped(text: str) -> str:
    return re.sub(r'(^|[ (])"', r"\1``", " ".join(text.split())).translate(_ESCAPES)


def prose(text: str) -> str:
    """`escaped`, with places to break within names such as `model.norm=batch,skip=none`."""
    return re.sub(r"(\\_|[=/:,])(?=[^\s\d])", r"\1\\allowbreak{}", escaped(text))


def tabular(headings: Sequence[str], rows: Sequence[Sequence[str]], is_text: Sequence[bool]) -> str:
    """In 9 or 8 points, with text wrapped. Columns that still do not fit go on in a block below."""
    columns = list(map(_Column, headings, zip(*rows, strict=True), is_text, strict=False))
    if _width_em(columns) * _EM_PT[9] + _gaps_pt(columns) <= COLUMN_PT:
        return _set([columns], 9)
    if _fits(columns):
        return _set([columns], 8)
    first, *rest = columns
    fewest = math.ceil(_width_em(rest, wrapped=True) * _EM_PT[8] / COLUMN_PT)
    counts = range(max(fewest, 1), min(4 * fewest + 1, len(rest)), math.ceil(fewest / 4) or 1)
    layouts = [[[first, *block] for block in _split(rest, n)] for n in counts]
    layouts = [blocks for blocks in layouts if all(map(_fits, blocks))]
    layouts.append([[first, column] for column in rest] or [[first]])
    return _set(min(layouts, key=lambda blocks: sum(map(_line_count, blocks))), 8)


class _Column:
    def __init__(self, heading: str, cells: Sequence[str], is_text: bool) -> None:
        self.heading, self.cells, self.is_text = heading, cells, is_text
        word_em = max(map(_em, _PIECES.findall(heading)), default=0)
        self.full_em = max(min(word_em, _HEADING_PT / _EM_PT[8]), *map(_em, cells))
        self.least_em = min(self.full_em, _TEXT_PT / _EM_PT[8]) if is_text else self.full_em


def _set(blocks: list[list[_Column]], points: int) -> str:
    tabulars = [_block(block, points) for block in blocks]
    font = rf"\fontsize{{{points}}}{{{points + 2}}}\selectfont"
    spacing = rf"\setlength{{\tabcolsep}}{{{_GAP_PT / 2}pt}}"
    return f"{{{font}{spacing}%\n" + "\\par\\smallskip\n".join(tabulars) + "}\n"


def _fits(columns: list[_Column]) -> bool:
    return _width_em(columns, wrapped=True) * _EM_PT[8] + _gaps_pt(columns) <= COLUMN_PT


def _line_count(columns: list[_Column]) -> int:
    """With one for the rules."""
    lines = [
        [len(_wrap(text, width_em)) for text in (column.heading, *column.cells)]
        for column, width_em in zip(columns, _widths_em(columns, 8), strict=True)
    ]
    return 1 + sum(map(max, zip(*lines, strict=True)))


def _widths_em(columns: list[_Column], points: int) -> list[float]:
    """The room that is left goes to the wrapped columns, by their need."""
    spare_em = (COLUMN_PT - _gaps_pt(columns)) / _EM_PT[points] - _width_em(columns, wrapped=True)
    need_em = _width_em(columns) - _width_em(columns, wrapped=True)
    share = min(max(spare_em, 0) / need_em, 1) if need_em else 1
    return [c.full_em - (1 - share) * (c.full_em - c.least_em) for c in columns]


def _block(columns: list[_Column], points: int) -> str:
    widths = _widths_em(columns, points)

    def line(cells: Sequence[str], anchor: str) -> str:
        places = zip(cells, widths, columns, strict=True)
        return " & ".join(_cell(text, em, c.is_text, anchor) for text, em, c in places) + r" \\"

    alignment = "".join("l" if column.is_text else "r" for column in columns)
    name, start = "tabular", "{@{}"
    if points == 8:  # it nearly fills the column, or is one of several blocks
        name, start = "tabular*", r"{\linewidth}{@{\extracolsep{\fill}}"
    lines = [
        rf"\noindent\begin{{{name}}}{start}{alignment}@{{}}}}",
        r"\toprule",
        line([column.heading for column in columns], "b"),
        r"\midrule",
        *(line(row, "t") for row in zip(*(column.cells for column in columns), strict=True)),
        r"\bottomrule",
        rf"\end{{{name}}}",
    ]
    return "\n".join(lines)


def _cell(text: str, width_em: float, is_text: bool, anchor: str) -> str:
    lines = list(map(escaped, _wrap(text, width_em)))
    if len(lines) == 1:
        return lines[0]
    stacked = r"\\".join(lines)
    column = "@{}l@{}" if is_text else "@{}r@{}"
    return rf"\begin{{tabular}}[{anchor}]{{{column}}}{stacked}\end{{tabular}}"


def _wrap(text: str, width_em: float) -> list[str]:
    lines = [""]
    for piece in _PIECES.findall(text):
        for part in [piece] if _em(piece) <= width_em else piece:
            if lines[-1] and _em(lines[-1] + part) > width_em:
                lines.append("")
            lines[-1] += part
    return lines


def _split(columns: list[_Column], count: int) -> list[list[_Column]]:
    """Into `count` blocks of about equal width."""
    total_em, so_far_em = _width_em(columns, wrapped=True) + len(columns), 0.0
    blocks: list[list[_Column]] = [[] for _ in range(count)]
    for column in columns:
        width_em = column.least_em + 1
        blocks[math.floor(count * (so_far_em + width_em / 2) / total_em)].append(column)
        so_far_em += width_em
    return [block for block in blocks if block]


def _width_em(columns: Sequence[_Column], *, wrapped: bool = False) -> float:
    return sum(column.least_em if wrapped else column.full_em for column in columns)


def _gaps_pt(columns: Sequence[_Column]) -> int:
    return _GAP_PT * (len(columns) - 1)


@lru_cache(maxsize=4096)
def _em(text: str) -> float:
    return sum(_WIDTHS_EM.get(character, 1.03) for character in text.strip())
