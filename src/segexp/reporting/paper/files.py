"""The folder `paper/`, whose LaTeX files go into a document unedited."""

import textwrap
from collections.abc import Sequence

from segexp.errors import UserError
from segexp.files import write_text
from segexp.reporting.latex import prose
from segexp.reporting.page import SavingPage
from segexp.reporting.paper.methods import methods
from segexp.reporting.paper.results import main_caption, main_table
from segexp.reporting.paper.slices import draw_slices, select_slices, slices_caption
from segexp.reporting.plots.names import key_file
from segexp.reporting.plots.style import save_figure
from segexp.reporting.references import References
from segexp.reporting.sections.scores import featured, selection
from segexp.reporting.verdicts.findings import Findings


def add_paper(
    page: SavingPage, studies: Sequence[Findings], references: Sequence[References] | None
) -> None:
    """Write the folder, and show its parts on the page. Without `references`, no patient shows."""
    page.section("For the paper")
    _add_table(page, studies)
    if references:
        _add_slices(page, studies, references)
    paragraph = methods(studies)
    write_text(page.folder / "paper/methods.txt", f"{paragraph}\n")
    # A long name may leave TeX no good break; a loose line is better than one in the margin.
    text = f"{{\\emergencystretch=4em\n{_filled(prose(paragraph))}\\par}}\n"
    write_text(page.folder / "paper/methods.tex", text)
    page.paragraph(f"Methods. {paragraph}")


def _add_table(page: SavingPage, studies: Sequence[Findings]) -> None:
    tables = [
        main_table(one, one.scores.dataset if len(studies) > 1 else "Variant") for one in studies
    ]
    for place, table in enumerate(tables, start=1):
        page.saved_table("main" if len(tables) == 1 else f"main_{place}", table)
    body = "\\par\\medskip\n".join(table.latex() for table in tables)
    caption = _caption(main_caption(studies), "tab:results")
    write_text(page.folder / "paper/table.tex", _float("table", caption + body))


def _add_slices(
    page: SavingPage, studies: Sequence[Findings], references: Sequence[References]
) -> None:
    ranks = ("hardest", "median", "easiest")[: max(4 - len(studies), 1)]
    variants = featured(studies[0])
    try:
        found = [
            select_slices(one.scores, variants, own, ranks)
            for one, own in zip(studies, references, strict=True)
        ]
    except UserError as error:
        return page.warnings([f"The figure of slices is left out. {error}"])
    if not (selections := [one for one in found if one]):
        return page.paragraph("These runs kept no label maps, so there is no figure of slices.")
    png = save_figure(draw_slices(selections), page.folder / "paper/slices")
    caption = slices_caption(selections, ranks) + selection(studies[0], variants)
    page.image(png, caption)
    key = key_file(png).read_text("utf-8") if key_file(png).exists() else ""
    body = "\\includegraphics{paper/slices.pdf}\n" + _caption(f"{caption} {key}", "fig:slices")
    return write_text(page.folder / "paper/figure.tex", _float("figure", body))


def _float(kind: str, body: str) -> str:
    return f"\\begin{{{kind}}}[tbp]\n\\centering\n{body}\\end{{{kind}}}\n"


def _caption(text: str, label: str) -> str:
    return f"\\caption{{{_filled(prose(text))}}}\n\\label{{{label}}}\n"


def _filled(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
