import json
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import entropy

import segexp
from segexp import predict
from segexp.inference.prediction import Prediction
from segexp.reporting import predictions
from segexp.reporting.plots.overlays import sheet

GEOMETRY = (
    *("dim", "pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@pytest.fixture
def segment(trained_run):
    def run(source, *options, run=trained_run.path, output="out"):
        return predict.main([f"run={run}", f"input={source}", f"output={output}", *options])

    return run


def names(folder):
    files = (p for p in Path(folder).rglob("*") if p.is_file() and ".segexp" not in p.parts)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def assert_same_geometry(path, original):
    ours, theirs = nib.load(path).header, nib.load(original).header
    for field in GEOMETRY:
        assert np.array_equal(ours[field], theirs[field]), field
    assert ours.get_data_dtype().kind == "u"


def write_cine(scan, stored):
    """ES, ED and ES again."""
    ed = nib.load(scan)
    es = stored(str(scan).replace("frame01", "frame09"))
    nib.save(nib.Nifti1Image(np.stack([es, stored(scan), es], -1), None, ed.header), "cine.nii.gz")
    return np.prod(ed.header.get_zooms()) / 1000


def test_sform_and_pixdim_both_survive(segment, trained_run, scan, stored):
    assert segment(scan) == 0
    assert_same_geometry(f"out/{scan.name}", scan)
    written = nib.load(f"out/{scan.name}")
    assert np.array_equal(written.affine, np.diag([-1, -1, 1, 1]))
    assert written.header.get_zooms()[2] == 10
    assert np.array_equal(written.dataobj, segexp.load_run(trained_run.path).predict(scan))


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("shape", [(37, 53), (37, 53, 4)])
def test_oblique_scaled_scans_keep_their_geometry_and_lose_their_text(segment, kind, shape):
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2) * (2, 3, 8), (5, -7, 9))
    image = kind(np.random.default_rng(0).random(shape), affine, dtype=np.int16)
    image.set_qform(affine, 1)
    image.header["descrip"] = "a name"
    nib.save(image, "scan.nii.gz")
    Path("scan.nii.gz").rename("Scan ü.NII.GZ")
    assert segment("Scan ü.NII.GZ") == 0
    assert_same_geometry("out/Scan ü.NII.GZ", "Scan ü.NII.GZ")
    written = nib.load("out/Scan ü.NII.GZ")
    assert (written.dataobj.slope, written.header["descrip"]) == (1, b"segexp labels.")


def test_odd_real_files_keep_their_geometry(segment, real_data):
    folder = real_data / "nifti-oddities"
    assert segment(folder) == 0
    for path in folder.iterdir():
        assert_same_geometry(f"out/{path.name}", path)


def test_acdc_folders_are_searched_and_their_references_left_alone(segment, small_acdc):
    shutil.copytree(small_acdc / "testing", "in")
    Path("in/patient006/._patient006_frame01.nii.gz").write_text("resource fork")
    for _ in range(2):  # the second time must not segment the first one's label maps
        assert segment("in", output="in/out") == 0
    expected = [f"patient00{n}_frame0{frame}.nii.gz" for n in (6, 7) for frame in (1, 9)]
    assert names("in/out") == [*expected, "prediction.json"]


def test_subfolders_are_kept_where_names_collide(segment, scan):
    for folder in ("in/a", "in/b"):
        Path(folder).mkdir(parents=True)
        shutil.copy(scan, f"{folder}/image.nii.gz")
    assert segment("in") == 0
    assert names("out") == ["a/image.nii.gz", "b/image.nii.gz", "prediction.json"]


def test_channels_in_files_of_their_own(segment, altered_run, scan, stored, capsys):
    run = altered_run(plan={"intensity": [{"method": "zscore"}] * 2}, config={})
    header, channels = nib.load(scan).header, [stored(scan), stored(scan)[::-1]]
    Path("in").mkdir()
    files = {"a_0000": 0, "a_0001": 1, "gap_0000": 0, "gap_0002": 1, "lone_0000": 0}
    arrays = {name: channels[index] for name, index in files.items()}
    for name, array in (arrays | {"stacked": np.stack(channels, -1)}).items():
        nib.save(nib.Nifti1Image(array, None, header), f"in/{name}.nii")
    assert segment("in", run=run) != 0
    errors = capsys.readouterr().err
    assert "gap_0002.nii" in errors
    assert "lone_0000.nii has 1 channels" in errors
    assert names("out") == ["a.nii", "prediction.json", "stacked.nii"]
    assert segment("in/a_0001.nii", run=run, output="one") == 0
    assert stored("out/a.nii").any()
    for same in ("out/stacked.nii", "one/a.nii"):
        assert np.array_equal(stored("out/a.nii"), stored(same))


def test_one_bad_file_stops_no_other(segment, scan, capsys):
    Path("in").mkdir()
    for name in "ac":
        shutil.copy(scan, f"in/{name}.nii.gz")
    Path("in/b.nii.gz").write_bytes(scan.read_bytes()[:9000])
    assert segment("in") != 0
    out, errors = capsys.readouterr()
    assert errors.count("\n") == 1
    assert "b.nii.gz" in errors
    assert "2 of 3" in out
    assert names("out") == ["a.nii.gz", "c.nii.gz", "prediction.json"]


def test_a_failed_write_leaves_no_label_map(segment, scan, monkeypatch, capsys):
    def fill_the_disk(image, stream):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(nib.Nifti1Image, "to_stream", fill_the_disk)
    assert segment(scan) != 0
    assert "No space left" in capsys.readouterr().err
    assert names("out") == ["prediction.json"]


@pytest.mark.parametrize(
    ("source", "output"), [("in", "in"), ("in/a.nii.gz", "link"), ("far", "in")]
)
def test_an_input_is_never_overwritten(segment, scan, capsys, source, output):
    for folder in ("in", "far"):
        Path(folder).mkdir()
    shutil.copy(scan, "in/a.nii.gz")
    Path("link").symlink_to("in")
    Path("far/a.nii.gz").symlink_to("../in/a.nii.gz")
    assert segment(source, "overwrite=true", output=output) != 0
    assert "overwrite the input" in capsys.readouterr().err
    assert Path("in/a.nii.gz").read_bytes() == scan.read_bytes()


def test_other_peoples_label_maps_are_replaced_only_on_request(segment, scan, capsys):
    Path("out").mkdir()
    reference = Path(shutil.copy(str(scan).replace(".nii", "_gt.nii"), f"out/{scan.name}"))
    before = reference.read_bytes()
    assert segment(scan) != 0
    assert "overwrite=true" in capsys.readouterr().err
    assert reference.read_bytes() == before
    assert segment(scan, "overwrite=true") == 0
    assert reference.read_bytes() != before


def test_a_corrected_prediction_is_refused_before_any_work(segment, scan, stored, capsys):
    shutil.copytree(scan.parent, "in")
    assert segment("in") == 0
    image = nib.load(corrected := Path("out/patient006_frame09.nii.gz"))
    labels = stored(corrected).copy()
    labels[0, 0, 0] = 1
    nib.save(nib.Nifti1Image(labels, None, image.header), corrected)
    Path("out", scan.name).unlink()
    assert segment("in") == 2
    assert corrected.name in capsys.readouterr().err
    assert names("out") == [corrected.name, "prediction.json"]
    assert segment(scan) == 0
    assert np.array_equal(stored(corrected), labels)


@pytest.mark.parametrize("name", ["prediction.json", "overlays/cine.png", "cine_volumes.csv"])
def test_a_users_own_file_stays(segment, scan, stored, name, capsys):
    write_cine(scan, stored)
    Path("out/overlays").mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert segment("cine.nii.gz", "overlays=true") == 2
    assert name in capsys.readouterr().err
    assert Path("out", name).read_text() == "mine"


def test_extras_stay_only_beside_the_label_map_that_they_explain(segment, altered_run, scan):
    assert segment(scan, "uncertainty=true") == segment(scan) == 0
    assert f"uncertainty/{scan.name}" in names("out")
    assert segment(scan, run=altered_run(config={})) == 0
    assert names("out") == [scan.name, "prediction.json"]


def test_one_folder_does_not_mix_meanings_of_an_id(segment, altered_run, scan, capsys):
    shutil.copy(scan, "other.nii.gz")
    swapped = altered_run(plan={"classes": {1: "lv", 2: "myo", 3: "rv"}})
    assert segment(scan) == 0
    assert segment("other.nii.gz", run=swapped) == 2
    assert "other classes" in capsys.readouterr().err
    assert segment(scan, run=swapped) == 0


def test_many_classes_probabilities_wait_on_disk(altered_run, monkeypatch):
    classes = {label: f"organ{label}" for label in range(1, 118)}
    run = altered_run(plan={"classes": classes}, config={})
    scan = np.random.default_rng(0).random((48, 48, 40), np.float32)
    nib.save(nib.Nifti1Image(scan, np.diag([3, 3, 9, 1])), "scan.nii")
    monkeypatch.setattr("segexp.inference.prediction._MOST_BYTES_IN_MEMORY", 2**16)
    segmenter = segexp.load_run(run)
    frames = segmenter.read([Path("scan.nii")])
    tracemalloc.start()  # it sees numpy's arrays
    with closing(Prediction(segmenter, frames, Path("out"))) as prediction:
        total = sum(prediction.probability(index) for index in range(118))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.allclose(total, 1, atol=1e-3)
    assert peak_bytes < 118 * scan.size * 2 / 4  # a quarter of all of them in half precision


@pytest.mark.parametrize("crop", [None, (40, 80)])
def test_probabilities_and_uncertainty_explain_the_labels(segment, altered_run, scan, stored, crop):
    options = ("probabilities=true", "uncertainty=true", "largest_component=false")
    assert segment(scan, *options, run=altered_run(plan={"crop": crop})) == 0
    classes = ("background", "rv", "myo", "lv")
    chances = np.stack([stored(f"out/probabilities/{name}/{scan.name}") for name in classes])
    assert np.allclose(chances.sum(0), 1, atol=1e-3)
    assert np.mean(chances.argmax(0) != stored(f"out/{scan.name}")) < 2e-4
    assert np.allclose(stored(f"out/uncertainty/{scan.name}"), entropy(chances, base=4), atol=5e-3)


def test_a_cine_gets_its_curve_and_ejection_fraction(segment, scan, stored):
    voxel_ml = write_cine(scan, stored)
    assert segment("cine.nii.gz", "overlays=true") == segment(scan) == 0
    assert_same_geometry("out/cine.nii.gz", "cine.nii.gz")
    labels = stored("out/cine.nii.gz")
    assert np.array_equal(labels[..., 1], stored(f"out/{scan.name}"))
    lv_ml = (labels == 3).sum(axis=(0, 1, 2)) * voxel_ml
    assert pd.read_csv("out/cine_volumes.csv").lv_ml.tolist() == pytest.approx(lv_ml, rel=1e-5)
    function = json.loads(Path("out/cine_function.json").read_text())
    assert (function["ed_frame"], function["es_frame"]) == (2, 1)
    assert function["lv_ef_percent"] == pytest.approx(100 * (1 - lv_ml[0] / lv_ml[1]))
    for picture in ("out/cine_volumes.png", "out/overlays/cine.png"):
        assert np.ptp(np.asarray(Image.open(picture).convert("RGB")), axis=-1).max() > 100


def test_overlays_show_the_reference_and_name_the_case_and_slices(
    segment, scan, stored, monkeypatch, capsys
):
    sheets = []
    monkeypatch.setattr(predictions, "sheet", lambda *given: sheets.append(given) or sheet(*given))
    assert segment(scan, "overlays=true") == 0
    rows, title, _ = sheets.pop()
    captions = [caption for row in rows for caption, _ in row]
    reference = str(scan).replace(".nii", "_gt.nii")
    assert title == "patient006_frame01"
    for index in np.flatnonzero(stored(reference).any(axis=(0, 1))):
        assert {f"reference, slice {index}", f"prediction, slice {index}"} <= set(captions)

    shutil.copy(scan, "患者.nii.gz")
    assert segment("患者.nii.gz", "overlays=true") == 0
    assert all(caption.startswith("slice ") for caption, _ in sheets.pop()[0][0])
    assert Path("out/overlays/患者.key.txt").read_text("utf-8") == "[1] is 患者.\n"
    assert segment("患者.nii.gz", "overlays=true", f"truth={reference}") == 0
    for ours, theirs in zip(rows[0], sheets.pop()[0][0], strict=True):
        assert ours == theirs

    nib.save(nib.Nifti1Image(np.ones((3, 3, 3), np.uint8), np.eye(4)), "患者_gt.nii.gz")
    assert segment("患者.nii.gz", "overlays=true") == 0
    assert "drawn without it" in capsys.readouterr().err


def test_a_cine_with_no_heart_has_no_ejection_fraction(segment, capsys):
    nib.save(nib.Nifti1Image(np.zeros((40, 40, 3, 2), np.int16), np.eye(4) * 2), "blank.nii")
    assert segment("blank.nii", "overlays=true") == 0
    assert "missed in some frames" in capsys.readouterr().err
    assert json.loads(Path("out/blank_function.json").read_text())["lv_ef_percent"] is None


def test_a_ventricle_that_is_missed_in_one_frame_gets_no_ejection_fraction():
    volumes = {"lv_ml": (100.0, 0.0, 40.0), "rv_ml": (120.0, 90.0, 60.0)}
    frames = [{name: volumes[name][frame] for name in volumes} for frame in range(3)]
    predictions.write_cine(Path("cine"), frames, "")
    function = json.loads(Path("cine_function.json").read_text())
    assert (function["lv_ef_percent"], function["rv_ef_percent"]) == (None, 50)
    assert (function["ed_frame"], function["es_frame"]) == (1, 3)


def test_every_output_of_a_synthetic_run_says_so(segment, altered_run, scan, stored, capsys):
    write_cine(scan, stored)
    run = altered_run(plan={"synthetic": True})
    assert segment("cine.nii.gz", "probabilities=true", "uncertainty=true", run=run) == 0
    assert "synthetic" in capsys.readouterr().err
    for path in Path("out").rglob("*.nii.gz"):
        assert b"synthetic" in nib.load(path).header["descrip"].item()
    for name in ("prediction.json", "cine_function.json"):
        assert json.loads(Path("out", name).read_text())["synthetic"] is True
    assert pd.read_csv("out/cine_volumes.csv").synthetic.all()


@pytest.mark.parametrize(
    ("source", "output", "words"),
    [
        ("nowhere", "out", "Cannot read nowhere"),
        ("empty", "out", "holds no NIfTI"),
        ("notes.txt", "out", "not a NIfTI"),
        ("a.nii.gz", "notes.txt", "names a file"),
        ("a.nii.gz", "labels.nii.gz", "names a file"),
        ("a.nii.gz", "notes.txt/out", "Cannot write"),
        ("a.nii.gz", "", "output="),
    ],
)
def test_mistakes_get_one_line(segment, scan, capsys, source, output, words):
    Path("empty").mkdir()
    Path("notes.txt").touch()
    shutil.copy(scan, "a.nii.gz")
    assert segment(source, output=output) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_predict_and_evaluate_import_only_what_they_need(trained_run, scan):
    script = f"""
import sys
from segexp import evaluate, predict
truth = {str(scan).replace(".nii", "_gt.nii")!r}
assert evaluate.main([f"pred={{truth}}", f"truth={{truth}}", "output=scores", "classes=[a]"]) == 0
assert "torch" not in sys.modules
assert predict.main([{f"run={trained_run.path}"!r}, {f"input={scan}"!r}, "output=out"]) == 0
slow = {{"pytorch_lightning", "monai", "wandb", "pandas", "matplotlib", "hydra", "torch._dynamo"}}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
