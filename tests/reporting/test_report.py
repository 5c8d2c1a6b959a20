import csv
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from reporting.generated_study import GeneratedStudy, Variant

from segexp.records.folders import run_folders
from segexp.records.formats import Pretraining
from segexp.reporting.plots.scores import pretraining_length
from segexp.reporting.report import print_report, write_report
from segexp.reporting.scores import load_scores
from segexp.reporting.study import load_study
from segexp.reporting.table import Table
from segexp.specs.report import ReportSpec

ODD_NAME = r"=<b>[/red] $\frac$ 5%_a|b"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    study = GeneratedStudy(tmp_path_factory.mktemp("reports") / "study", extras=True)
    variants = {
        "base": Variant(0, {"model.depth": 3, "skip": "none"}),
        ODD_NAME: Variant(0.04, {"model.depth": 3, "skip": ODD_NAME}),
        "deep": Variant(0, {"model.depth": 5, "skip": "none"}, outcomes={0: "diverged"}),
        "late": Variant(0, {"model.depth": 5, "skip": ODD_NAME}, outcomes={1: "missing"}),
    }
    return write_report(ReportSpec(study=str(study.sweep(variants, question="Is it <i>?"))))


@pytest.fixture
def undrawn(monkeypatch, report):
    """Build figures but skip rendering them, which takes most of a report's time."""
    png = report.page.parent / "figures" / "forest.png"
    monkeypatch.setattr("segexp.reporting.page.save_figure", lambda figure, stem: png)


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Parsed(report.page.read_text())
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert not {"script", "link", "i"} & set(page.tags)
    assert {ODD_NAME, "Is it <i>?", "deep (survivors only)", "patient005_ED"} <= set(page.texts)
    assert "segexp train -m sweeps=made_up tune=lr" in page.texts
    assert report.warnings[0].startswith("The data are synthetic")


def test_every_table_and_figure_comes_in_each_format(report):
    tables = "verdicts effects recipe main scores cost class_verdicts class_dice class_hd95"
    tables += " protocol_slicewise cardiac hardest_cases outcomes left_out"
    figures = "forest axes grid confusion learning_curves cost bland_altman"
    expected = {f"{name}.{kind}" for name in tables.split() for kind in ("md", "tex", "csv")}
    expected |= {f"{name}.{kind}" for name in figures.split() for kind in ("png", "pdf")}
    expected |= {"table.tex", "methods.tex", "methods.txt"}
    assert {path.name for path in report.page.parent.glob("[!.]*/*")} == expected
    assert not {"Hidy's table", "Charmchi's table"} & set(Parsed(report.page.read_text()).texts)


def test_tables_hold_the_runs_own_numbers(report):
    folders = run_folders(report.page.parents[1])
    summaries = [folder.read_summary() for folder in folders if folder.path.parent.name == "deep"]
    dice = [s.scores["val"].mean_dice if s.scores else 0 for s in summaries]
    tables = report.page.parent / "tables"
    assert float(read_csv(tables / "scores.csv")[2]["dice"]) == pytest.approx(sum(dice) / 3)
    assert float(read_csv(tables / "outcomes.csv")[2]["collapse_rate"]) == pytest.approx(1 / 3)
    first = read_csv(tables / "verdicts.csv")[0]
    assert (first["variant"], first["verdict"]) == (f"'{ODD_NAME}", "better")
    assert float(first["low"]) == report.verdicts["low"][0]


def test_names_stay_text_in_latex_and_markdown():
    table = Table("A\ncaption", [{"Variant": f"[1]{ODD_NAME}\nx_y", "Dice": "0.9 ± 0.1"}])
    assert table.latex().splitlines()[::6] == [
        "% A caption",
        r"{[}1{]}=\textless{}b\textgreater{}{[}/red{]} \$\textbackslash{}frac\$ 5\%\_a\textbar{}b"
        r" x\_y & 0.9 $\pm$ 0.1 \\",
    ]
    row = r"| \[1\]=\<b\>\[/red\] \$\\frac\$ 5%\_a\|b x_y | 0.9 ± 0.1 |"
    assert table.markdown().splitlines()[2] == row


def test_names_stay_text_in_the_terminal(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    print_report(report)
    row = next(line for line in capsys.readouterr().out.splitlines() if ODD_NAME in line)
    assert "better" in row
    assert row.split()[-1] == f"{report.verdicts['detectable'][0]:.3f}"


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_chromium_shows_the_page(report, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    options += ["--enable-logging=stderr", "--dump-dom", report.page.as_uri()]
    shown = subprocess.run(["chromium", *options], capture_output=True, text=True, timeout=120)
    page = Parsed(shown.stdout)
    assert (page.tags.count("table"), page.tags.count("img")) == (14, 7 + 4)
    assert ODD_NAME in page.texts
    assert "CONSOLE" not in shown.stderr


def test_an_anonymous_report_keeps_no_patient_of_an_earlier_one(report, tmp_path, undrawn):
    output = shutil.copytree(report.page.parent, tmp_path / "public")
    study = report.page.parents[1]
    public = write_report(ReportSpec(study=str(study), output=str(output), anonymous=True))
    assert Parsed(public.page.read_text()).tags.count("img") == 7
    assert not [text for text in ("made_up", str(study)) if text in public.page.read_text()]
    files = [path for path in output.rglob("*") if path.is_file()]
    assert not [path for path in files if b"patient00" in path.read_bytes()]

    (output / "tables/hardest_cases.csv").write_text("the user's own copy")
    again = write_report(ReportSpec(study=str(study), output=str(output), anonymous=True))
    assert "hardest_cases.csv" in again.warnings[-1]


@pytest.mark.parametrize(
    ("outcomes", "answer"),
    [
        ({"a": "finished"}, "it is the only variant"),
        ({"a": "finished", "b": "finished"}, "no verdict on b (needs two seeds on each side)"),
        ({"a": "crashed", "b": "finished"}, "no verdict on b (no finished runs"),
        ({"a": "diverged", "b": "diverged"}, "no verdict on b"),
    ],
)
def test_the_barest_studies_still_get_a_page(tmp_path, undrawn, outcomes, answer):
    variants = {name: Variant(outcomes={0: outcome}) for name, outcome in outcomes.items()}
    path = GeneratedStudy(tmp_path / "study", spacing_known=False).sweep(variants, seeds=1)
    report = write_report(ReportSpec(study=str(path)))
    assert answer in report.answer
    assert answer in report.page.read_text()


def test_pretraining_is_plotted_against_each_measure_of_length(tmp_path):
    variants = {"scratch": Variant()}
    for epoch in (10, 2):
        length = Pretraining(epoch=epoch, images_seen=500 * epoch, top1=epoch / 20)
        variants[f"epoch{epoch}"] = Variant(epoch / 200, pretraining=length)
    scores = load_scores(load_study(GeneratedStudy(tmp_path).sweep(variants)), "val")
    panels = pretraining_length(scores).axes
    for axes, lengths in zip(panels, ([2, 10], [1000, 5000], [0.1, 0.5]), strict=True):
        scratch, curve = axes.lines
        assert list(curve.get_xdata()) == pytest.approx(lengths)
        gains = curve.get_ydata().astype(float) - scratch.get_ydata()[0]
        assert gains == pytest.approx([0.01, 0.05], abs=0.003)


def test_reporting_imports_neither_torch_nor_pyplot():
    code = (
        "import sys, segexp.reporting.report;"
        "sys.exit(bool({'torch', 'wandb', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
