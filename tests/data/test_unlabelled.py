import pickle

import numpy as np
import pytest
from data.awkward_scans import body
from data.generated_scans import opened, save, scan, write_plain

from segexp.data.cache import cached_cases
from segexp.errors import UserError
from segexp.evaluation.leaks import refuse_seen_patients
from segexp.runs.transfer.unlabelled import without_labels


@pytest.fixture
def dataset(tmp_path):
    root = write_plain(tmp_path / "data", names=[f"patient{n}_ED" for n in range(5)])
    (tmp_path / "split.yaml").write_text("{train: [patient0_ED, patient1_ED], val: [patient2_ED]}")
    return opened(root, split="split.yaml", foreground_share=0.5)


def files(tmp_path, **images):
    return {name: (save(tmp_path / f"{name}.nii", image),) for name, image in images.items()}


def test_further_scans_join_unless_they_show_a_held_out_patient(dataset, tmp_path):
    more = files(
        tmp_path,
        stranger=scan(50)[0],
        patient3_ES=scan(51)[0],
        patient2_ES=scan(52)[0],
        renamed_val=scan(2)[0],
        renamed_train=scan(0)[0],
        cine=np.stack([scan(53)[0], scan(54)[0]], axis=-1),
    )
    unlabelled = pickle.loads(pickle.dumps(without_labels(dataset, more)))
    cases = unlabelled.cases("train")
    assert [c.name for c in cases] == ["patient0_ED", "patient1_ED", "patient3_ES", "stranger"]
    assert unlabelled.notes == [
        "Left out, as they show validation or test patients: patient2_ES, renamed_val.",
        "Left out, as they have several frames: cine.",
    ]
    assert (unlabelled.slice_count("train"), unlabelled.spec.foreground_share) == (16, 0)
    slices = np.stack([case.read() for case in cached_cases(unlabelled, cases)])
    assert not slices[:, :, 1].any()
    labelled = cached_cases(dataset, dataset.cases("train"))[0].read()
    np.testing.assert_array_equal(slices[0, :, 0], labelled[:, 0])
    assert labelled[:, 1].any()

    seen = refuse_seen_patients(dataset, "all", unlabelled.training_identities(), "It")
    assert [case.name for case in seen] == ["patient0_ED", "patient1_ED", "patient3_ED"]


def test_scans_of_another_kind_are_all_named(dataset, tmp_path):
    more = files(tmp_path, ct=body(0, ct=True)[0], torn=scan(9)[0])
    more["torn"][0].write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)2 problems.*ct\.nii .*like CT.*torn\.nii"):
        without_labels(dataset, more)
