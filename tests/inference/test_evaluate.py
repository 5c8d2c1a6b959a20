import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from segexp import evaluate, predict
from segexp.reporting import evaluation

AFFINE = np.diag([2.0, 2, 5, 1])


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(evaluation, "_draw", lambda *_: None)


def box(*labels, shift=0):
    """A 10 x 4 x 2 block for each label. Shifted by one voxel, its Dice is 0.9."""
    array = np.zeros((16, 20, 4), np.uint8)
    for place, label in enumerate(labels):
        array[2 + shift : 12 + shift, 5 * place + 1 : 5 * place + 5, 1:3] = label
    return array


def save(name, array, affine=AFFINE):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), f"{name}.nii.gz")


def score(*options, pred="pred", truth="truth"):
    return evaluate.main([f"pred={pred}", f"truth={truth}", "output=out", *options])


def table(name="cases", folder="out"):
    return pd.read_csv(f"{folder}/{name}.csv", dtype={"class": str})


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def own_rows(run, name, split):
    return table(name, run.path).query("split == @split").reset_index(drop=True)


def test_predict_then_evaluate_reproduces_the_runs_cases(trained_run, small_acdc, no_figures):
    testing = small_acdc / "testing"
    assert predict.main([f"run={trained_run.path}", f"input={testing}", "output=pred"]) == 0
    assert score(truth=testing) == 0
    for name in ("cases", "cardiac"):
        expected = own_rows(trained_run, name, "test")
        pd.testing.assert_frame_equal(table(name).assign(split="test"), expected, rtol=1e-12)


def test_a_run_is_scored_beside_its_record(trained_run):
    shutil.copytree(trained_run.path, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert evaluate.main(["run=run", "split=test"]) == 0
    assert evaluate.main(["run=run", "output=run"]) != 0
    assert all(path.read_bytes() == content for path, content in before.items())

    folder = Path("run/evaluations/acdc-test")
    cases = table(folder=folder)
    pd.testing.assert_frame_equal(cases, own_rows(trained_run, "cases", "test"))
    assert summary(folder)["scores"]["test"] == summary("run")["scores"]["test"]
    for word, column in (("phase", "phase"), ("diagnosis", "group")):
        found = table(f"dice_by_{word}", folder).set_index([column, "class"]).dice
        assert found.to_dict() == pytest.approx(
            cases.groupby([column, "class"]).dice.mean().to_dict()
        )
    errors = table("cardiac", folder).eval("error = pred - true").groupby("measure").error
    bias = table("agreement", folder).set_index("measure").bias
    assert bias.to_dict() == pytest.approx(errors.mean().to_dict())
    figures = {path.stem for path in (folder / "figures").iterdir()}
    assert figures == {"bland_altman", "confusion", "best", "median", "worst"}


def test_a_moved_dataset_other_protocols_and_a_synthetic_run(altered_run, small_acdc, no_figures):
    shutil.copytree(small_acdc, "moved")
    run = altered_run(plan={"synthetic": True})
    assert evaluate.main([f"run={run}", "data.root=moved", "protocol=[slicewise,grid]"]) == 0
    (folder,) = run.glob("evaluations/acdc-val-*")
    assert list(summary(folder)["protocols"]) == ["default", "slicewise", "grid", "unfiltered"]
    assert set(table("cases-slicewise", folder).protocol) == {"slicewise"}
    assert summary(folder)["synthetic"]
    assert all(pd.read_csv(path).synthetic.all() for path in folder.glob("*.csv"))


def test_a_run_on_another_dataset_with_other_ids(trained_run, scan, stored, capsys, no_figures):
    reference = nib.load(str(scan).replace(".nii", "_gt.nii"))
    for folder in ("other/images", "other/labels"):
        Path(folder).mkdir(parents=True)
    shutil.copy(scan, "other/images/a.nii.gz")
    renumbered = np.uint8([0, 9, 2, 1])[np.asarray(reference.dataobj)]
    nib.save(nib.Nifti1Image(renumbered, None, reference.header), "other/labels/a.nii.gz")
    arguments = [f"run={trained_run.path}", "data=folder", "data.root=other", "output=out"]
    assert evaluate.main(arguments) != 0
    assert "classes=[" in capsys.readouterr().err
    assert evaluate.main([*arguments, "classes=[1:LV,2:myo,9:rv]"]) == 0
    assert table().dice.tolist() == own_rows(trained_run, "cases", "test").dice[:3].tolist()
    assert summary()["cases_seen_in_training"] == 0


def test_training_cases_never_pass_as_held_out(trained_run, capsys, no_figures):
    arguments = [f"run={trained_run.path}", "output=out"]
    assert evaluate.main([*arguments, "data.fold=1"]) != 0
    assert "trained on patient" in capsys.readouterr().err
    assert evaluate.main([*arguments, "split=train"]) == 0
    assert "no held-out score" in capsys.readouterr().err
    assert summary()["cases_seen_in_training"] == summary()["cases"] == 8


def test_label_maps_with_known_scores():
    save("pred/a", box(1, 200, shift=1).astype(np.float32))
    save("truth/a", box(1, 200))
    save("pred/b", box())
    save("truth/b", box(1))
    assert score("protocol=transunet") == 0
    cases = table().fillna({"empty": "", "dice": -1})
    assert cases[["case", "class", "dice", "empty"]].to_numpy().tolist() == [
        ["a", "1", 0.9, ""],
        ["a", "200", 0.9, ""],
        ["b", "1", 0, "pred"],
        ["b", "200", -1, "both"],
    ]
    assert (cases.hd_mm[0], cases.volume_true_ml[0]) == pytest.approx((2, 1.6))
    assert table("cases-transunet").hd95_px.tolist() == [1, 1, 0, 0]
    assert summary()["scores"]["all"]["mean_dice"] == pytest.approx((0.45 + 0.9) / 2)
    assert score("classes=[200:liver]") == 0
    assert table()["class"].tolist() == ["liver", "liver"]
    assert not Path("out/cases-transunet.csv").exists()


@pytest.mark.parametrize(
    ("preds", "truths", "cases"),
    [
        (["a_0000", "b_0000"], ["a", "b"], ["a", "b"]),
        (["amos_0000", "amos_0001"], ["amos_0000", "amos_0001"], ["amos_0000", "amos_0001"]),
        (["amos_0000"], ["amos_0000_gt"], ["amos_0000"]),
        (["img0001"], ["label0001"], ["case0001"]),
        (["a", "a_4d"], ["a/a_gt"], ["a"]),
        (["x/seg", "y/seg"], ["x/seg", "y/seg"], ["x/seg", "y/seg"]),
    ],
)
def test_pairing_by_name(preds, truths, cases):
    for name in preds:
        save(f"pred/{name}", box(1, shift=1))
    for name in truths:
        save(f"truth/{name}", box(1))
    assert score() == 0
    assert dict(table()[["case", "dice"]].to_numpy()) == dict.fromkeys(cases, 0.9)


@pytest.mark.parametrize("suffix", ["_pred", ""])
def test_a_reference_among_the_predictions_is_not_taken_for_one(suffix):
    save(f"both/a{suffix}", box(1, shift=1))
    save("both/a_gt", box(1))
    assert score(pred="both", truth="both") == 0
    assert table().dice.tolist() == [0.9]


def test_unpaired_files_are_listed(capsys):
    for name in ("pred/a", "pred/stray", "truth/a", "truth/lost1", "truth/lost2"):
        save(name, box(1))
    assert score() != 0
    errors = capsys.readouterr().err
    assert all(f"{name}.nii.gz" in errors for name in ("stray", "lost1", "lost2"))
    assert score("subset=true") != 0
    assert not Path("out").exists()
    Path("pred/stray.nii.gz").unlink()
    assert score("subset=true") == 0
    assert table().case.tolist() == ["a"]


def test_all_faulty_pairs_are_listed_at_once(capsys):
    for name in "abcd":
        save(f"truth/{name}", box(1))
    save("pred/a", box(1)[:8])
    save("pred/b", box(1) * 1.5)
    save("pred/c", np.arange(box().size, dtype=np.int16).reshape(box().shape))
    save("pred/d", box(1), AFFINE * (2, 2, 2, 1))
    assert score() != 0
    errors = capsys.readouterr().err
    for words in ("4 problems", "(8, 20, 4) against (16, 20, 4)", "1.5", "an image?", "spacing"):
        assert words in errors


def test_voxels_are_paired_by_the_headers_unless_told_otherwise(capsys):
    save("truth/a", box(1, 2))
    Path("pred").mkdir()
    turned = nib.load("truth/a.nii.gz").as_reoriented([[2, -1], [0, -1], [1, 1]])
    nib.save(turned, "pred/a.nii.gz")
    assert score() == 0
    assert table().dice.tolist() == [1, 1]
    save("pred/a", box(1, 2), np.diag([-1, -1, 1, 1]))
    assert score() != 0
    assert "by_index=true" in capsys.readouterr().err
    assert score("by_index=true") == 0
    assert table().eval("dice * volume_pred_ml").tolist() == pytest.approx([1.6, 1.6])


def test_a_decathlon_description_names_the_classes():
    for name in ("pred/a", "task/labelsTr/a"):
        save(name, box(1))
    Path("task/dataset.json").write_text('{"labels": {"0": "background", "1": "=liver", "2": "b"}}')
    assert score(truth="task/labelsTr") == 0
    assert table()["class"].tolist() == ["'=liver", "b"]
    assert summary()["scores"]["all"]["per_class"]["b"]["dice"] is None


@pytest.mark.parametrize("flat", [False, True])
def test_patient002s_known_values_come_out(real_data, stored, no_figures, flat):
    truth = real_data / "acdc" / "training" / "patient002"
    Path("flat").mkdir()
    for path in truth.glob("*_gt.nii.gz"):
        # Made from the affine alone, as most scripts do, these have lost the spacing.
        save(f"pred/{path.name[:-10]}", stored(path), nib.load(path).affine)
        shutil.copy(path, "flat")
    assert (score("classes=acdc", truth="flat") if flat else score(truth=truth)) == 0
    found = table("cardiac").set_index("measure").pred
    known = {"lv_edv_ml": 265.74, "lv_esv_ml": 188.30, "lv_ef_percent": 29.14, "myo_mass_g": 168.46}
    assert found[list(known)].to_dict() == pytest.approx(known, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("pred=pred", "Give run="),
        ("pred=pred truth=truth run=run", "no effect"),
        ("pred=pred truth=truth split=test", "no effect"),
        ("pred=pred truth=truth data=acdc", "no effect"),
        ("pred=pred truth=truth protocol=grid", "needs run="),
        ("pred=pred truth=truth protocol=medpy", "transunet"),
        ("pred=pred truth=truth classes=[1:a,1:b]", "once"),
        ("pred=pred truth=nowhere", "nowhere"),
        ("run=RUN data.spacing_mm=2", "no effect"),
        ("run=RUN data.rot=x", "data.root"),
    ],
)
def test_mistakes_get_one_line(trained_run, capsys, arguments, words):
    save("pred/a", box(1))
    save("truth/a", box(1))
    assert evaluate.main([a.replace("RUN", str(trained_run.path)) for a in arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
