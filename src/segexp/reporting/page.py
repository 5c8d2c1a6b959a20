"""A self-contained HTML page, built from top to bottom. All text is escaped."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from segexp.files import write_text
from segexp.reporting.plots.names import key_file
from segexp.reporting.plots.style import save_figure
from segexp.reporting.table import Table


@dataclass
class _Section:
    title: str
    blocks: list[dict[str, Any]] = field(default_factory=list)


class Page:
    """Each method adds a block to the latest section. Sections left empty are not shown."""

    def __init__(self, title: str, kind: str) -> None:
        """`kind` is the small line above the title, such as `Study report`."""
        self.title = title
        self.kind = kind
        self._sections = [_Section("")]

    def section(self, title: str) -> None:
        self._sections.append(_Section(title))

    def lead(self, text: str, detail: str = "", command: str = "") -> None:
        """The page's main finding, set large."""
        self._add("lead", text=text, detail=detail, command=command)

    def paragraph(self, text: str) -> None:
        self._add("paragraph", text=text)

    def warnings(self, texts: Iterable[str]) -> None:
        if texts := list(texts):
            self._add("warnings", texts=texts)

    def code(self, lines: Iterable[str]) -> None:
        self._add("code", text="\n".join(lines))

    def table(self, table: Table, badge_column: str | None = None) -> None:
        """Cells of `badge_column` are set as coloured badges."""
        self._add("table", table=table, badge_column=badge_column)

    def image(self, png: Path, caption: str) -> None:
        """Embed a PNG file, such as the one that `style.save_figure` returns."""
        self.gallery({caption: png})

    def gallery(self, pngs: Mapping[str, Path]) -> None:
        """Embed PNG files by caption, side by side where there is room."""
        encoded = {}
        for caption, png in pngs.items():
            if key_file(png).exists():
                caption = f"{caption} {key_file(png).read_text('utf-8').strip()}"
            encoded[caption] = base64.b64encode(png.read_bytes()).decode()
        if encoded:
            self._add("images", images=encoded)

    def html(self) -> str:
        environment = Environment(
            loader=PackageLoader("segexp.reporting"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        sections = [section for section in self._sections if section.blocks]
        template = environment.get_template("page.html")
        return template.render(title=self.title, kind=self.kind, sections=sections)

    def write(self, path: Path) -> None:
        write_text(path, self.html())

    def _add(self, kind: str, **content: Any) -> None:
        self._sections[-1].blocks.append({"kind": kind, **content})


class SavingPage(Page):
    """A page that also saves its tables and figures in `folder`, which is an `Output`'s draft."""

    def __init__(self, title: str, kind: str, folder: Path) -> None:
        super().__init__(title, kind)
        self.folder = folder

    def saved_table(self, name: str, table: Table | None, badge_column: str | None = None) -> None:
        if table and table.rows:
            table.save(self.folder / "tables" / name)
            self.table(table, badge_column)

    def saved_figure(self, name: str, figure: Figure | None, caption: str) -> None:
        if figure:
            self.image(save_figure(figure, self.folder / "figures" / name), caption)
