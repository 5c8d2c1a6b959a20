"""What goes into a paper: LaTeX that compiles as it is, display names, and the same slices."""

import re
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from reporting.generated_study import GeneratedStudy, Variant, crossed, examined

import segexp
from segexp import UserError, report
from segexp.inference.archive import archive_folder, read_label_map
from segexp.records.tables import read_table
from segexp.reporting.paper.methods import methods
from segexp.reporting.paper.results import main_table
from segexp.reporting.paper.slices import select_slices
from segexp.reporting.references import References
from segexp.reporting.report import write_report
from segexp.reporting.table import Table, number
from segexp.reporting.verdicts.external import with_external
from segexp.reporting.verdicts.findings import examine
from segexp.specs.report import ReportSpec

ORGANS = (
    "spleen right_kidney left_kidney gallbladder oesophagus liver stomach aorta inferior_vena_cava "
    "portal_and_splenic_vein pancreas right_adrenal left_adrenal"
)
needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX Live is not installed")


def assert_compiles(folder, body):
    """In LNCS's own class if it is installed, and otherwise at its width."""
    start = r"\IfFileExists{llncs.cls}{\def\kind{llncs}}{\def\kind{article}}\documentclass{\kind}"
    packages = r"\usepackage{booktabs,graphicx}\setlength{\textwidth}{122mm}"
    document = f"{start}{packages}\\begin{{document}}\n{body}\n\\end{{document}}\n"
    (folder / "document.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "document.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1500:]
    assert not re.findall(r".*(?:Overfull|Float too large).*", done.stdout)


def all_latex(folder):
    files = [*sorted(folder.glob("paper/*.tex")), *sorted(folder.glob("tables/*.tex"))]
    return "\n".join(rf"\input{{{file.relative_to(folder)}}}\clearpage" for file in files)


@pytest.fixture
def undrawn(monkeypatch, tmp_path):
    (png := tmp_path / "figure.png").touch()
    monkeypatch.setattr("segexp.reporting.page.save_figure", lambda figure, stem: png)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A study of two variants with two seeds, whose runs kept their label maps."""
    output = tmp_path_factory.mktemp("paper")
    for skip in ("none", "projection"):
        for seed in (0, 1):
            options = f"skip={skip}", f"variant=skip={skip}", f"seed={seed}", "data.folds=2"
            run = segexp.fit(*tiny, *options, "trainer.max_steps=70", f"output_dir={output}")
    return GeneratedStudy(run.study), run


@needs_tex
@pytest.mark.parametrize("classes", ["rv myo lv", ORGANS], ids=["hearts", "thirteen organs"])
def test_every_table_fits_an_lncs_column(tmp_path, undrawn, classes):
    variants = crossed(
        lambda model, _: 0.03 * (model == "unet"),
        model=["unet", "monai.networks.nets:AttentionUnet"],
        **{"model.deep_supervision": ["50%_&_#1", "{none}"]},
    )
    variants[list(variants)[1]].outcomes = {0: "diverged", 1: "missing"}
    study = GeneratedStudy(tmp_path / "study", 3, extras=True, classes=tuple(classes.split()))
    folder = write_report(
        ReportSpec(study=str(study.sweep(variants, budgets=(0.25, 1))))
    ).page.parent
    assert len(list(folder.glob("tables/*.tex"))) >= 14
    assert_compiles(folder, all_latex(folder))


@needs_tex
def test_tables_of_any_shape_fit(tmp_path):
    rng = np.random.default_rng(0)
    characters = list("abcdefghijklmnopqrstuvwxyzWMQ0123456789 _=,.%&#$<>[]{}~^\\|+é")

    def text(most):
        return "".join(rng.choice(characters, rng.integers(1, most)))

    tables = []
    for _ in range(60):
        names, headings = text(20), [text(25) for _ in range(rng.integers(1, 14))]
        rows = [
            {names: text(70)}
            | {heading: number(rng.normal() * 10**i % 1e5, 3) for i, heading in enumerate(headings)}
            | {"Note": text(90)}
            for _ in range(3)
        ]
        tables.append(Table(text(50), rows, text_columns=("Note",)).latex() + "\\clearpage")
    assert_compiles(tmp_path, "\n".join(tables))


def test_the_main_table_adds_up_and_is_one_block_for_hearts(tmp_path):
    study = GeneratedStudy(tmp_path / "study")
    study.sweep(
        {"skip=projection": Variant(-0.03), "skip=none": Variant()}, 3, 2, baseline="skip=none"
    )
    table = main_table(examined(study))
    assert table.headings == [
        *("Variant", "rv", "myo", "lv", "Mean", "HD95 (mm)", "Params", "Difference [95% CI]", "")
    ]
    baseline, variant = table.records
    assert variant["dice"] - baseline["dice"] == pytest.approx(variant["difference"])
    assert variant["dice"] == pytest.approx(np.mean([variant[f"dice_{c}"] for c in study.classes]))
    assert [row[-3::2] for row in table.cells] == [["0.80M", ""], ["0.80M", "↓"]]
    assert table.latex().count(r"\toprule") == 1


def test_display_names_for_choices_variants_datasets_and_classes(tmp_path):
    study = GeneratedStudy(tmp_path / "study")
    study.sweep(crossed(lambda *_: 0, skip=["none", "my:Skip"], loss=["ce", "dice"]), seeds=2)
    names = ("skip=none:Plain", "skip=my:Skip:Ours", "phantom:Phantoms", "rv:RV")
    found = examined(study, names=names)
    assert list(found.verdicts["variant"]) == [
        "Plain, loss=dice",
        "Ours, loss=ce",
        "Ours, loss=dice",
    ]
    assert list(found.effects["effect"])[:2] == ["Ours", "loss=dice"]
    assert '"Plain, loss=ce", on synthetic Phantoms (RV, myo, lv)' in methods([found])
    assert "Plain is skip=none and Ours is skip=my:Skip." in methods([found])

    Path("names.yaml").write_text("skip=none,loss=ce: U-Net\n")
    assert examined(study, names="names.yaml").question.baseline == "U-Net"
    for names, message in [
        (("skip=nome:Plain",), "Did you mean 'skip=none'"),
        (("rv:X", "lv:X"), "two things as 'X'"),
        (("Plain",), "NAME:SHOWN"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(ReportSpec(study=str(study.path), names=names))


def test_the_same_slices_are_shown_under_each_variant(trained):
    study, _ = trained
    scores = examined(study).scores
    ranks = ("hardest", "median", "easiest")
    shown = select_slices(scores, scores.present, References(scores), ranks).cases
    dice = scores.cases.groupby("case")["dice"].mean()
    assert shown[0].title.startswith(f"Hardest: {dice.idxmin()}, slice ")
    assert shown[-1].title.startswith(f"Easiest: {dice.idxmax()}, slice ")
    for case in shown:
        name, index = re.fullmatch(r"\w+: (.*), slice (\d+)", case.title).groups()
        assert set(np.unique(case.truth)) == {0, 1, 2, 3}
        for variant, labels in case.predictions.items():
            first = min(scores.scored(variant), key=lambda run: run.summary.seed)
            assert np.array_equal(labels, read_label_map(first.folder, "val", name)[int(index)])
    easiest = shown[-1]
    assert np.mean(easiest.truth[easiest.predictions["skip=none"] == 3] == 3) > 0.5


@needs_tex
def test_a_trained_studys_paper_compiles_and_an_anonymous_one_shows_no_patient(trained, undrawn):
    options = [f"study={trained[0].path}", "output=out"]
    assert report.main(options) == 0
    assert {path.name for path in Path("out/paper").iterdir()} == {
        *("table.tex", "figure.tex", "methods.tex", "methods.txt", "slices.pdf", "slices.png")
    }
    paragraph = Path("out/paper/methods.txt").read_text()
    for fact in ("2 seeds for 70 steps", "Muon", "rate was 0.02", "rotation", "without it, "):
        assert fact in paragraph
    assert_compiles(Path("out"), all_latex(Path("out")))

    assert report.main([*options, "anonymous=true"]) == 0
    assert not list(Path("out/paper").glob("[sf]*"))


def test_another_tools_label_maps_become_a_row(trained, undrawn):
    study, run = trained
    maps = shutil.copytree(archive_folder(run, "val"), Path("theirs"))
    found = write_report(
        ReportSpec(study=str(study.path), external=("nnU-Net:theirs",), output="o")
    )
    row = found.verdicts.set_index("variant").loc["nnU-Net"]
    assert row["mean"] == pytest.approx(run.read_summary().scores["val"].mean_dice)
    assert row["low"] < row["difference"] < row["high"]
    assert "leaves out the training noise of nnU-Net" in row["note"]
    assert "leaves out the training noise" in found.answer
    assert "nnU-Net†" in Path("o/tables/main.md").read_text()
    assert read_table(Path("o/tables/scores.csv"))["hd95_mm"].iloc[-1] == pytest.approx(
        run.read_summary().scores["val"].mean_hd95_mm
    )

    scores = examined(study).scores
    twice = with_external(scores, [("nnU-Net", maps)] * 2, References(scores))
    seeded = examine(twice, ReportSpec(study="any", baseline="nnU-Net")).verdicts
    assert list(seeded["baseline_seeds"]) == [2, 2]
    assert not seeded["note"].str.contains("training noise").any()

    spec = ReportSpec(study=str(study.path), external=("nnU-Net:theirs",), output="o")
    files = sorted(maps.glob("*.nii.gz"))
    for path in files:
        image = nib.load(path)
        swapped = np.array([0, 3, 2, 1], np.uint8)[np.asarray(image.dataobj)]
        nib.save(nib.Nifti1Image(swapped, None, image.header), path)
    with pytest.raises(UserError, match="needs the dataset's own ids"):
        write_report(spec)
    files[0].unlink()
    with pytest.raises(UserError, match=f"no label map for {files[0].name.split('.')[0]}"):
        write_report(spec)


@needs_tex
def test_several_datasets_get_one_page_and_one_paper(tmp_path, undrawn):
    for name, classes in {"hearts": ("rv", "lv"), "livers": ("liver",)}.items():
        study = GeneratedStudy(tmp_path / name, 4, dataset=name, classes=classes)
        study.sweep({"base": Variant(), "good": Variant(0.03)})
    assert report.main(["study=[hearts,livers]", "names=[hearts:Hearts]"]) == 0
    folder = tmp_path / "hearts+livers"
    assert "good is better on both datasets" in (folder / "report.html").read_text()
    assert (tmp_path / "livers/report/report.html").exists()
    assert list(read_table(folder / "tables/verdicts.csv")["dataset"]) == ["Hearts", "livers"]
    assert (folder / "paper/methods.txt").read_text().count("The optimiser was") == 1
    assert_compiles(folder, all_latex(folder))
