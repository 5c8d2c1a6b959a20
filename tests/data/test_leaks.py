import shutil
from pathlib import Path

import generated_synapse
import h5py
import nibabel as nib
import numpy as np
import pytest
from data.generated_scans import opened, write_plain

import segexp
from segexp import evaluate
from segexp.data.dataset import open_dataset
from segexp.errors import UserError
from segexp.evaluation.leaks import refuse_seen_patients
from segexp.files import digest
from segexp.inference.loading import load_member
from segexp.specs.data import DataSpec

FORMAT_1 = Path(__file__).parents[1] / "release" / "format1"


@pytest.fixture
def hdf5_copy(small_acdc, tmp_path):
    root = tmp_path / "hdf5"
    root.mkdir()
    for path in small_acdc.glob("training/*/*_frame??.nii.gz"):
        image, labels = (nib.load(str(path).replace(".nii", f"{s}.nii")) for s in ("", "_gt"))
        with h5py.File(root / path.name.replace(".nii.gz", ".h5"), "w") as file:
            file.update(image=image.get_fdata().T / 2000, label=np.asarray(labels.dataobj).T)
    return root


def test_acdc_patients_are_known_in_either_form(small_acdc, hdf5_copy):
    Path("a.yaml").write_text("{train: [patient001, patient002], val: [patient003]}")
    Path("b.yaml").write_text("{train: [patient001], val: [patient002, patient003]}")
    learned = opened(hdf5_copy, "acdc", split="a.yaml").training_identities()
    alike, other = (opened(small_acdc, "acdc", split=name) for name in ("a.yaml", "b.yaml"))
    assert refuse_seen_patients(alike, "val", learned, "It") == []
    with pytest.raises(UserError, match="It trained on patient002 of the val split"):
        refuse_seen_patients(other, "val", learned, "It")
    assert len(refuse_seen_patients(other, "all", learned, "It")) == 4


def test_phantom_patients_are_not_acdcs(hdf5_copy):
    learned = open_dataset(DataSpec()).training_identities()
    assert refuse_seen_patients(opened(hdf5_copy, "acdc"), "all", learned, "It") == []


def test_a_run_on_synapses_slices_is_not_scored_on_their_raw_scans(tmp_path, tiny, capsys):
    numbers = (5, 6, 23)
    slices = generated_synapse.write_preprocessed(tmp_path / "slices", numbers, ())
    raw = generated_synapse.write_raw(tmp_path / "raw", numbers)
    data = ("data=synapse", f"data.root={slices}", "data.split=kfold", "data.folds=3")
    run = segexp.fit(*tiny[4:], *data, "data.patch_size=32", "trainer.max_steps=2")
    assert evaluate.main([f"run={run.path}", f"data.root={raw}", "data.fold=1"]) == 2
    assert "The run trained on case00" in capsys.readouterr().err


def test_another_scan_of_a_training_patient_is_a_leak(tmp_path):
    root = write_plain(tmp_path / "data", names=[f"p{n}_frame0{f}" for n in range(5) for f in "12"])
    fewer = shutil.copytree(root, tmp_path / "fewer")
    for path in list(fewer.rglob("*frame02*")):
        path.unlink()
    seen = refuse_seen_patients(opened(root), "all", opened(fewer).training_identities(), "It")
    assert len(seen) == 8


def test_the_hashes_that_format_1_stored_are_recognised(tmp_path):
    learned = set(load_member(next(FORMAT_1.glob("study/tiny/fold0*"))).train_scans)
    assert learned == open_dataset(DataSpec()).training_identities()
    raw = opened(generated_synapse.write_raw(tmp_path, [5]), "synapse", split="overfit")
    assert refuse_seen_patients(raw, "all", {digest("synapse", "case0005")}, "It")
