"""Each verb, into a folder that holds the user's own files."""

import shutil
from pathlib import Path

import pytest

import segexp
from segexp import analyze, evaluate, export, predict, report
from segexp.records.tables import read_table


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.*") if path.is_file()}


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    return files("mine")


@pytest.fixture
def score(small_acdc):
    truth = small_acdc / "testing/patient006/patient006_frame01_gt.nii.gz"
    return lambda *more: evaluate.main(
        [f"pred={truth}", f"truth={truth}", "output=mine", "classes=acdc", *more]
    )


def test_evaluate_removes_only_its_own_files(score):
    mine = put("mine/figures/worst.png", "mine/dice_by_age.csv", "mine/cases-grid.csv")
    assert score("protocol=slicewise") == 0
    assert Path("mine/cases-slicewise.csv").exists()
    assert score() == 0
    assert not Path("mine/cases-slicewise.csv").exists()
    assert mine.items() <= files("mine").items()


def test_evaluate_replaces_a_users_table_only_when_told_to(score, capsys):
    mine = put("mine/cases.csv")
    assert score() == 2
    assert "cases.csv" in capsys.readouterr().err
    assert files("mine") == mine
    assert score("overwrite=true") == score() == 0


@pytest.mark.parametrize(
    ("verb", "name", "output"),
    [(export, "model.onnx", "mine/model.onnx"), (analyze, "confirm.yaml", "mine")],
)
def test_a_file_in_the_way_is_refused_before_the_work(trained_run, verb, name, output, capsys):
    mine = put(f"mine/{name}")
    assert verb.main([f"run={trained_run.path}", f"output={output}"]) == 2
    out, errors = capsys.readouterr()
    assert not out
    assert name in errors
    assert files("mine") == mine


def test_report_keeps_a_users_files_and_a_studys_own_report_goes_on(capsys):
    shutil.copytree(Path(__file__).parents[1] / "release/format1/study", "study")
    mine = put("mine/figures/cost.pdf", "mine/tables/verdicts.tex")
    assert report.main(["study=study", "output=mine"]) == 2
    assert "figures/cost.pdf" in capsys.readouterr().err
    assert files("mine") == mine

    put("study/report/figures/cost.pdf", "study/report/tables/verdicts.tex")
    assert report.main(["study=study"]) == 0
    assert "figures/cost.pdf" in capsys.readouterr().err
    for name in ("figures/cost.pdf", "tables/verdicts.tex"):
        assert Path("study/report", name).read_text() == "mine"
    assert Path("study/report/new/figures/cost.pdf").read_bytes().startswith(b"%PDF")


def test_a_runs_kept_label_maps_score_as_the_run_did_and_stay(trained_run, small_acdc):
    run = shutil.copytree(trained_run.path, Path("run"))
    kept, truth = run / "predictions/test", small_acdc / "testing"
    before = files(kept)
    shutil.copy(truth / "patient006/patient006_frame01.nii.gz", "new.nii.gz")
    assert predict.main([f"run={run}", "input=new.nii.gz", f"output={kept}"]) == 2
    assert files(kept) == before
    assert evaluate.main([f"pred={kept}", f"truth={truth}", "output=scores"]) == 0
    again, scored = read_table(Path("scores/cases.csv")), read_table(trained_run.cases)
    for column in ("case", "class", "dice", "hd95_mm"):
        assert again[column].tolist() == scored.query("split == 'test'")[column].tolist()


def test_an_exported_checkpoint_is_evaluated_beside_itself(trained_run):
    assert export.main([f"run={trained_run.path}", "output=model.ckpt"]) == 0
    root = segexp.load_run(trained_run.path).spec.data.root
    assert evaluate.main(["run=model.ckpt", "data=acdc", f"data.root={root}", "split=test"]) == 0
    (table,) = Path("model-evaluations").glob("*/cases.csv")
    scored = read_table(trained_run.cases).query("split == 'test'")
    assert read_table(table)["dice"].tolist() == scored["dice"].tolist()
    assert analyze.main(["run=model.ckpt"]) == 2
