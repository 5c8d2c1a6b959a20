import shutil

import numpy as np
import pytest
from data.generated_scans import contents, opened, refusal

from segexp.errors import UserError


@pytest.fixture
def acdc(small_acdc, tmp_path):
    return shutil.copytree(small_acdc, tmp_path / "ACDC" / "database")


def test_the_testing_folder_is_the_test_split_from_any_sensible_root(acdc):
    for root in (acdc.parent, acdc, acdc / "training"):
        dataset = opened(root, "acdc")
        assert dataset.split.patients["test"] == ["patient006", "patient007"]
        assert [case.phase for case in dataset.cases("val")] == ["ED", "ES"]
    assert dataset.plan.classes == {1: "rv", 2: "myo", 3: "lv"}
    assert dataset.plan.cardiac


def test_a_testing_folder_without_labels_matters_only_to_those_who_test(acdc):
    for path in acdc.glob("testing/*/*_gt.nii.gz"):
        path.unlink()
    dataset = opened(acdc, "acdc")
    with pytest.raises(UserError, match="no test patients"):
        dataset.require("test")


def test_clutter_and_windows_text_give_the_clean_folders_result(acdc):
    clean, patient = contents(opened(acdc, "acdc")), acdc / "training" / "patient001"
    text = (patient / "Info.cfg").read_text().replace(": ", " :\t").replace("\n", ". # ok\r\n\r\n")
    (patient / "Info.cfg").unlink()
    (patient / "INFO.CFG").write_bytes(text.lower().encode("utf-8-sig"))
    for path in (patient.parent / "MANDATORY_CITATION.md", patient / "._patient001_frame01.nii.gz"):
        path.write_text("not a scan")
    (patient / "patient001_frame01.nii.gz").rename(patient / "Patient001_Frame01.NII.GZ")
    dataset = opened(acdc, "acdc")
    assert contents(dataset) == clean
    assert dataset.cases("all")[0].group == "DCM"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Info.cfg: No such file"),
        (b"ED: 1\n", "needs a line such as 'ES: 12'"),
        (b"ED: 1\nES: 1\n", "the same frame as ED and ES"),
        (b"ED: 1\nES: 9\nED: 2\n", "gives ED twice"),
        (b"ED: 1\nES: 10\n", "patient002_frame10.nii.gz is missing"),
        ("ED: 1\nES: 9\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_info_file_is_named(acdc, text, message):
    path = acdc / "training" / "patient002" / "Info.cfg"
    path.write_bytes(text) if text else path.unlink()
    assert message in refusal(acdc, "acdc", folds=2)


@pytest.fixture(scope="module")
def real_acdc(real_data):
    return opened(real_data / "acdc", "acdc")


def test_real_volumes_and_phases(real_acdc):
    surveys = {(case.patient, case.phase): s for case, s in real_acdc.surveys.items()}
    ed, es = surveys["patient002", "ED"], surveys["patient002", "ES"]
    assert ed.labels[3].voxels * ed.voxel_ml == pytest.approx(265.74, abs=0.01)
    assert es.labels[3].voxels * es.voxel_ml == pytest.approx(188.30, abs=0.01)
    assert ed.labels[2].voxels * ed.voxel_ml * 1.05 == pytest.approx(168.46, abs=0.01)
    frames = [(c.name[-2:], c.phase) for c in real_acdc.surveys if c.patient == "patient090"]
    assert frames == [("04", "ED"), ("11", "ES")]


def test_real_folds_are_those_of_the_first_release(real_data):
    first = [opened(real_data / "acdc", "acdc", fold=k).split.patients["val"][:2] for k in range(5)]
    numbers = [[int(patient[-3:]) for patient in fold] for fold in first]
    assert numbers == [[10, 17], [6, 9], [4, 5], [2, 3], [15, 16]]


def test_real_duplicate_patients_share_a_fold(real_data, real_acdc):
    for fold in range(5):
        val = opened(real_data / "acdc", "acdc", fold=fold).split.patients["val"]
        assert ("patient074" in val) == ("patient076" in val)


def test_a_named_split_trains_without_its_test_patients_but_cannot_test(real_data, real_acdc):
    dataset = opened(real_data / "acdc", "acdc", split="ssl4mis")
    assert [len(patients) for patients in dataset.split.patients.values()] == [70, 10, 0]
    with pytest.raises(UserError, match="lacks: patient001, patient007"):
        dataset.require("test")
    assert "lacks: patient001" in refusal(real_data / "acdc", "acdc", split="nnformer")


def test_real_hdf5_files_hold_the_same_cases_as_the_nifti_ones(real_data, real_acdc):
    dataset = opened(real_data / "acdc-h5", "acdc", folds=3)
    assert dataset.plan.spacing_mm is None
    assert len(dataset.surveys) == 6
    official = {case.name: case for case in real_acdc.surveys}
    for case in dataset.surveys:
        assert case.group == official[case.name].group
        ours = [volume.sliced("axial").array for volume in dataset.reader.read(case)]
        theirs = [v.sliced("axial").array for v in real_acdc.reader.read(official[case.name])]
        clipped = theirs[0].clip(max=np.percentile(theirs[0], 99))  # as this copy was
        assert np.corrcoef(ours[0].ravel(), clipped.ravel())[0, 1] > 0.99
        np.testing.assert_array_equal(ours[1], theirs[1])
