import re
import shutil
from dataclasses import replace

import generated_synapse as generated
import h5py
import nibabel as nib
import numpy as np
import pytest
from data.generated_scans import opened, refusal, save

import segexp
from segexp.data.cache import cached_cases
from segexp.data.readers.abdomen import CLASS_ORDERS, RAW_NAMES, infer_axes, misnamed_organs
from segexp.data.scans import read_labels
from segexp.data.survey import measure
from segexp.errors import UserError

ORGANS = [
    "aorta",
    "gallbladder",
    "left_kidney",
    "right_kidney",
    "liver",
    "pancreas",
    "spleen",
    "stomach",
]
TRAIN, TEST = (5, 6, 23), (1,)
FEW = {"split": "kfold", "folds": 3}


@pytest.fixture
def raw(tmp_path):
    return generated.write_raw(tmp_path / "raw", TRAIN + TEST)


@pytest.fixture
def preprocessed(tmp_path):
    return generated.write_preprocessed(tmp_path / "preprocessed", TRAIN, TEST)


def test_the_default_is_transunets_split_with_validation_from_its_training_patients(tmp_path):
    root = generated.write_raw(tmp_path, shape=(10, 32, 32))
    patients = opened(root, "synapse").split.patients
    numbers = {side: [int(name[4:]) for name in names] for side, names in patients.items()}
    assert tuple(numbers["test"]) == generated.TEST
    assert tuple(sorted(numbers["train"] + numbers["val"])) == generated.TRAIN
    assert len(numbers["val"]) == 4
    assert len(opened(root, "synapse", fold="all").cases("train")) == 18


def test_raw_ids_give_eight_organs_or_all_thirteen(raw):
    plan = opened(raw, "synapse", **FEW).plan
    assert plan.classes == dict(zip((8, 4, 3, 2, 6, 11, 1, 7), ORGANS, strict=True))
    assert plan.intensity[0].window_hu == (-125, 275)
    assert not plan.cardiac
    everything = opened(raw / "RawData" / "Training", "synapse", classes="all", **FEW)
    assert list(everything.plan.classes) == list(range(1, 14))


@pytest.mark.parametrize("order", generated.ORDERS)
def test_both_layouts_give_the_same_slices_under_the_same_names(raw, tmp_path, order):
    root = generated.write_preprocessed(tmp_path / order, TRAIN, TEST, order)
    datasets = opened(raw, "synapse", **FEW), opened(root, "synapse", class_order=order, **FEW)
    assert [dataset.plan.class_names for dataset in datasets] == [ORGANS, ORGANS]
    assert datasets[1].split.patients["test"] == ["case0001"]
    cached = [cached_cases(dataset, dataset.cases("all")) for dataset in datasets]
    for ours, theirs in zip(*cached, strict=True):
        np.testing.assert_allclose(ours.read(), theirs.read(), atol=1e-3)
    for other in {*generated.ORDERS, "raw"} - {order}:
        assert f"fit the order '{order}'" in refusal(root, "synapse", class_order=other, **FEW)


def test_an_order_can_be_listed_but_not_with_the_kidneys_swapped(preprocessed):
    assert opened(preprocessed, "synapse", class_order=ORGANS, **FEW).plan.class_names == ORGANS
    swapped = [*ORGANS[:2], "right_kidney", "left_kidney", *ORGANS[4:]]
    assert "on the liver's side" in refusal(preprocessed, "synapse", class_order=swapped, **FEW)
    assert "Did you mean 'liver'" in refusal(preprocessed, "synapse", class_order=["livre"])
    assert "twice" in refusal(preprocessed, "synapse", class_order=["liver", "liver"])


@pytest.mark.parametrize(
    ("kept", "unchecked", "oriented"),
    [((5, 7), 2, False), ((3, 4, 5), 2, False), ((3, 4, 5, 7), 1, False), (range(1, 9), 0, True)],
)
def test_what_few_organs_cannot_show_is_said_and_not_guessed(tmp_path, kept, unchecked, oriented):
    root = generated.write_preprocessed(tmp_path, TRAIN, ())
    for path in root.glob("train_npz/*"):
        arrays = dict(np.load(path))
        np.savez(path, **arrays | {"label": arrays["label"] * np.isin(arrays["label"], kept)})
    dataset = opened(root, "synapse", **FEW)
    assert sum("could not be checked" in note for note in dataset.notes) == unchecked
    assert dataset.plan.oriented == oriented


def test_remapped_labels_in_the_raw_layout_are_refused(raw):
    for path in raw.rglob("label*.nii.gz"):
        nifti = nib.load(path)
        save(path, generated.remapped(np.asarray(nifti.dataobj), "transunet"), nifti.affine)
    assert "cannot be labelled in BTCV's raw ids" in refusal(raw, "synapse", **FEW)


def test_problems_of_the_raw_layout(raw):
    folder = raw / "RawData" / "Training"
    (folder / "label" / "label0005.nii.gz").unlink()
    shutil.copy(folder / "img" / "img0001.nii.gz", folder / "img" / "img1.nii.gz")
    nifti = nib.load(path := folder / "img" / "img0006.nii.gz")
    save(path, np.asarray(nifti.dataobj) + 1024, nifti.affine)
    message = refusal(raw, "synapse")
    assert "img1.nii.gz share a case number" in message
    assert "img0005.nii.gz has no partner" in message
    assert re.search(r"img0006.nii.gz runs from .* about 1024 too high", message)
    assert "transunet split needs patients that the dataset lacks: case0005, case0007" in message
    assert "no effect on raw files" in refusal(raw, "synapse", class_order="emcad")


def test_problems_of_the_preprocessed_layout(preprocessed):
    slices = preprocessed / "train_npz"
    (slices / "case0005_slice007.npz").unlink()
    np.savez(slices / "case0006_slice003.npz", image=np.ones((9, 9)), label=np.ones((9, 9)))
    with h5py.File(preprocessed / "test_vol_h5" / "case0001.npy.h5", "r+") as file:
        file["image"][...] *= 255
    message = refusal(preprocessed, "synapse", **FEW)
    assert "lacks slice 7 of case0005" in message
    assert "case0006_slice003.npz holds an array of shape (9, 9)" in message
    assert "case0001.npy.h5 runs from 0 to" in message


def test_a_run_on_preprocessed_slices_segments_raw_scans_with_the_same_sides(preprocessed, raw):
    run = segexp.fit(
        *("data=synapse", f"data.root={preprocessed}", "data.split=kfold", "data.folds=3"),
        *("data.patch_size=48", "data.batch_size=8", "model.channels=16", "model.depth=3"),
        *("optim=adamw", "optim.lr=0.02", "trainer.max_steps=200", "trainer.validations=0"),
        *("stem=none", "upsampling=transposed", "lateral=concat", "logger=none", "test=true"),
    )
    scores = run.read_summary().scores["test"]
    assert scores.mean_hd95_mm is None
    # The kidneys look alike, so only the default augmentation's respect for sides tells them apart.
    assert min(scores.per_class[name]["dice"] for name in ORGANS[2:5]) > 0.6
    segmenter = segexp.load_run(run.path)
    assert not segmenter.postprocessing.one_component
    from_array = segmenter.predict(preprocessed / "test_vol_h5" / "case0001.npy.h5")
    nifti = nib.load(path := raw / "RawData" / "Training" / "img" / "img0001.nii.gz")
    assert np.mean(segmenter.predict(path) == from_array.transpose(1, 2, 0)) > 0.999
    with pytest.raises(UserError, match="Hounsfield"):
        segmenter.predict(save(raw / "scaled.nii", nifti.get_fdata().clip(0) / 400, nifti.affine))


@pytest.fixture(scope="module")
def btcv(real_data):
    """The 30 real label volumes, at a quarter of their in-plane resolution."""
    volumes = map(read_labels, sorted((real_data / "btcv-labels").iterdir()))
    return [replace(volume, array=volume.array[:, ::4, ::4].copy()) for volume in volumes]


def surveys_of(volumes, order=None):
    arrays = [generated.remapped(v.array, order) if order else v.array for v in volumes]
    return [measure(v, replace(v, array=a)) for v, a in zip(volumes, arrays, strict=True)]


@pytest.mark.parametrize("order", generated.ORDERS)
def test_real_labels_are_accepted_only_under_their_own_order(btcv, order):
    surveys = surveys_of([volume.reoriented("SPL") for volume in btcv], order)
    for claimed, organs in CLASS_ORDERS.items():
        fault = misnamed_organs(dict(enumerate(organs, start=1)), surveys)
        assert fault is None if claimed == order else f"fit the order '{order}'" in fault
    names = dict(enumerate(CLASS_ORDERS[order], start=1))
    for count in (1, 2, 3, 5):  # nor are a few unusual patients taken for a wrong order
        assert not any(misnamed_organs(names, surveys[i : i + count]) for i in range(30))


def test_axes_are_inferred_from_a_real_ct_in_every_axial_orientation(real_data):
    dataset = opened(real_data / "ct-case", "synapse", split="overfit")
    _, labels = dataset.reader.read(dataset.cases("all")[0])
    planes = [(a, b) for a in "AP" for b in "LR"]
    for axes in (up + "".join(p[::step]) for up in "SI" for p in planes for step in (1, -1)):
        assert infer_axes(RAW_NAMES, surveys_of([labels.reoriented(axes)])) == axes


def test_the_lower_part_of_a_real_abdomen_is_never_turned_upside_down(btcv):
    volumes = [volume.reoriented("SPL") for volume in btcv]
    for share in (0.5, 0.6, 0.7):
        parts = [replace(v, array=v.array[:, : int(share * v.shape[0])]) for v in volumes]
        assert {infer_axes(RAW_NAMES, [survey]) for survey in surveys_of(parts)} <= {"SAL", None}
        assert misnamed_organs(RAW_NAMES, surveys_of(parts)) is None


def test_every_real_label_volume_suggests_the_same_axes(btcv):
    surveys = surveys_of([volume.reoriented("SPL") for volume in btcv])
    assert {infer_axes(RAW_NAMES, [survey]) for survey in surveys} == {"SAL"}
