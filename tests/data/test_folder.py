import gzip
import shutil
import unicodedata

import nibabel as nib
import numpy as np
import pytest
from data.generated_scans import (
    AFFINE,
    contents,
    describe,
    opened,
    refusal,
    save,
    scan,
    write_plain,
)

import segexp
from segexp.data.dataset import open_dataset
from segexp.data.readers.base import Case, Reader
from segexp.errors import UserError
from segexp.records.tables import read_table
from segexp.specs.data import DataSpec


@pytest.fixture
def plain(tmp_path):
    return write_plain(tmp_path / "données (été) [1]")


@pytest.fixture
def nnunet(tmp_path):
    """Two channels, CT and MR, and a labelled test set."""
    root = tmp_path / "Dataset001_Blocks"
    for seed in range(7):
        image, labels = scan(seed)
        image[0] = -900
        subset = "Tr" if seed < 5 else "Ts"
        save(root / f"images{subset}" / f"case_{seed:04d}_0000.nii.gz", image - 100)
        save(root / f"images{subset}" / f"case_{seed:04d}_0001.nii.gz", image + 900, axes="SAR")
        save(root / f"labels{subset}" / f"case_{seed:04d}.nii.gz", labels)
    labels = {"background": 0, "small": 1, "large": 2}
    describe(root, channel_names={"0": " Ct.", "1": "T2"}, labels=labels)
    return root


def test_a_plain_folder_gets_its_plan_from_the_data(plain):
    plan = opened(plain).plan
    assert plan.classes == {1: "class_1", 2: "class_2"}
    assert (plan.slice_axis, plan.spacing_mm, plan.cardiac) == ("axial", 1.5, False)
    assert [one.method for one in plan.intensity] == ["zscore"]


def test_config_overrides_the_plan(plain):
    choices = {"slice_axis": "coronal", "spacing_mm": 3, "patch_size": (16, 24)}
    dataset = opened(plain, classes=["2"], normalization="minmax", **choices)
    assert dataset.plan.model_dump(include=set(choices)) == choices
    assert dataset.plan.classes == {2: "class_2"}
    assert dataset.plan.intensity[0].method == "minmax"
    assert dataset.slice_count("all") == 6 * 24


def test_nnunet_channels_are_stacked_in_order_and_normalised_by_kind(nnunet):
    dataset = opened(nnunet)
    assert dataset.plan.classes == {1: "small", 2: "large"}
    ct, mr = dataset.plan.intensity
    assert (ct.method, mr.method) == ("window", "zscore")
    assert ct.window_hu[0] < 100 < 200 < ct.window_hu[1]
    assert dataset.split.patients["test"] == ["case_0005", "case_0006"]
    image, _ = dataset.reader.read(dataset.cases("all")[0])
    np.testing.assert_allclose(image.array[1] - image.array[0], 1000, atol=1e-3)


@pytest.mark.parametrize(("channel", "message"), [(0, "lacks the channel"), (1, "has 1 channels")])
def test_a_missing_channel_is_refused(nnunet, channel, message):
    (nnunet / "imagesTr" / f"case_0002_000{channel}.nii.gz").unlink()
    assert f"case_0002_000{1 - channel}.nii.gz {message}" in refusal(nnunet)


def test_a_ct_that_was_already_rescaled_is_refused(nnunet):
    save(nnunet / "imagesTr" / "case_0001_0000.nii.gz", scan(1)[0] / 400)
    assert "case_0001_0000.nii.gz runs from" in refusal(nnunet)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"whole": [1, 2], "same": [2, 1]}, "twice"),
        ({"a": 1, "b": 2, "ignore": [3, 4]}, "ignore label is one id"),
        ({"a": 1, "b": 1}, "twice"),
        ({"1": "a", "2": "A"}, "twice"),
        ({"a": 1, "b": 2.5}, "whole-number id"),
        ({"a": 1, "b": 10**12}, "an id from 0 to 65535"),
        (["a", "b"], "not an nnU-Net or Decathlon description"),
        ({"a": 1}, "a.nii.gz holds the undeclared label value 2"),
    ],
)
def test_wrong_descriptions_are_refused(plain, labels, message):
    describe(plain, labels=labels)
    assert message in refusal(plain)


def test_clutter_and_other_spellings_give_the_clean_folders_result(plain):
    clean, images, labels = contents(opened(plain)), plain / "images", plain / "labels"
    for name in ("._a.nii.gz", ".DS_Store", "Thumbs.db", "notes.txt"):
        (images / name).write_bytes(b"\0\5\26\7")
    (images / "a.nii").write_bytes(gzip.decompress((images / "a.nii.gz").read_bytes()))
    (images / "b.nii.gz").rename(images / "b.NII.GZ")
    (labels / "c.nii.gz").rename(labels / "c_seg.nii.gz")
    save(labels / "d.nii.gz", scan(3)[1].astype(np.float32), axes="IAR")
    labels.rename(plain / "Labels")
    assert contents(opened(plain)) == clean


def test_accents_pair_however_they_are_encoded(tmp_path):
    root = write_plain(tmp_path, names=[*"abcd", "josé"])
    decomposed = unicodedata.normalize("NFD", "josé.nii.gz")
    (root / "labels" / "josé.nii.gz").rename(root / "labels" / decomposed)
    assert opened(root).cases("all")[-1].name == "josé"


def test_every_problem_is_listed_in_one_pass(tmp_path):
    root = write_plain(tmp_path / "data", names="abcdefghij")
    images, labels = root / "images", root / "labels"
    describe(root, labels={"0": "background", "1": "one", "2": "two"})
    save(images / "a.nii", scan(99)[0])
    (images / "b.nii.gz").write_bytes((images / "b.nii.gz").read_bytes()[:500])
    (labels / "c.nii.gz").unlink()
    (images / "d.nii.gz").unlink()
    save(labels / "e.nii.gz", scan(ids=(1, 25))[1])
    save(labels / "f.nii.gz", scan(shape=(16, 16, 3))[1])
    save(images / "g.nii.gz", np.zeros((20, 24, 4), np.int16))
    for folder, array in zip((images, labels), scan(7), strict=True):
        save(folder / "h.nii.gz", array, AFFINE @ np.diag([1000, 1000, 1000, 1]))
    (tmp_path / "split.yaml").write_text("{train: [b, i, j], val: [j, z]}")
    heading, *lines = refusal(root, split="split.yaml", spacing_mm=1.5).splitlines()
    expected = [
        "a.nii.gz differ",
        "c.nii.gz has no label map",
        "d.nii.gz has no image",
        "b.nii.gz is truncated",
        "f.nii.gz differ in shape",
        "e.nii.gz holds the undeclared label value 25",
        "g.nii.gz is blank",
        "lacks: z.",
        "has j in both train and val",
        "h.nii.gz would have slices of 24000 x 20000",
    ]
    assert heading == "10 problems:"
    assert [text for text, line in zip(expected, lines, strict=True) if text not in line] == []


def test_a_dangling_link_is_named(plain):
    (plain / "images" / "a.nii.gz").unlink()
    (plain / "images" / "a.nii.gz").symlink_to("moved.nii.gz")
    assert refusal(plain).endswith("a.nii.gz: No such file or directory.")


def test_a_pattern_groups_cases_by_patient(tmp_path):
    root = write_plain(tmp_path, names=[f"p{n}-visit{v}" for n in range(5) for v in (1, 2)])
    dataset = opened(root, patient_pattern=r"(p\d+)-")
    assert len(dataset.split.patients["val"]) == 1
    assert len(dataset.cases("val")) == 2
    assert "p0-visit2.nii.gz does not match" in refusal(root, patient_pattern="(.*)-visit1")
    assert "not a regular expression" in refusal(root, patient_pattern="(")


def test_array_files_have_no_spacing_or_sides(tmp_path):
    for folder, key, index in (("images", "image", 0), ("labels", "label", 1)):
        (tmp_path / folder).mkdir()
        for seed in range(5):
            np.savez(tmp_path / folder / f"{seed}.npz", **{key: scan(seed)[index].T})
    plan = opened(tmp_path).plan
    assert (plan.spacing_mm, plan.oriented) == (None, False)
    assert "hold no spacing" in refusal(tmp_path, spacing_mm=1)
    assert "holds no spacing, but other" in refusal(write_plain(tmp_path, names="ab"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("acdc", {}, "No ACDC patients in"),
        ("synapse", {}, "No Synapse data in"),
        ("phantom", {}, "not whose data it is"),
        ("acdc", {"modality": "ct"}, "data.modality has no effect"),
        ("folder", {"options": {"a": 1}}, "data.options has no effect"),
        ("folder", {"classes": ["liver"]}, "Unknown class 'liver'"),
    ],
)
def test_the_wrong_reader_or_option_is_explained(plain, name, options, message):
    assert message in refusal(plain, name, **options)


def test_a_missing_or_empty_root_is_explained(plain):
    with pytest.raises(UserError, match=r"needs data\.root"):
        open_dataset(DataSpec(name="acdc"))
    assert "is not a folder" in refusal(plain / "elsewhere")
    assert "needs images/ and labels/" in refusal(plain / "images")
    for folder in ("images", "labels"):
        shutil.rmtree(plain / folder)
        (plain / folder).mkdir()
    assert "No labelled scans" in refusal(plain)


class Pairs(Reader):
    def find_cases(self):
        self.label_names = {1: "one", 2: "two"}
        paths = self.root.glob(f"{self.spec.options['images']}/*.nii.gz")
        return [Case(p.name[0], p.name[0], (p,), self.root / "labels" / p.name) for p in paths]


def test_a_users_own_reader_is_checked_and_planned_alike(plain):
    dataset = opened(plain, "data.test_folder:Pairs", options={"images": "images"})
    assert dataset.plan.class_names == ["one", "two"]
    assert dataset.content_digest("val") == opened(plain).content_digest("val")


def test_an_awkward_read_only_dataset_trains_and_comes_back_under_its_own_ids(tmp_path):
    """37 x 53 pixels, ids 1 and 200, a class with no voxels, NaN, and a path with accents."""
    options = {"ids": (1, 200), "shape": (37, 53, 4)}
    root = write_plain(tmp_path / "données d'été, 2", **options)
    describe(root, labels={"background": 0, "one": 1, "never": 7, "many": 200})
    image, labels = scan(0, **options)
    image[30:, 40:] = np.nan
    path = save(root / "images" / "a.nii.gz", image)
    for entry in (root, *root.rglob("*")):
        entry.chmod(0o555)
    before = {entry: entry.stat().st_mtime_ns for entry in (root, *root.rglob("*"))}

    run = segexp.fit(
        *("data=folder", f"data.root={root}", "data.patch_size=32", "data.batch_size=8"),
        *("model.channels=8", "model.depth=2", "optim=adamw", "optim.lr=0.02", "augment=none"),
        *("trainer.max_steps=120", "trainer.validations=0", "logger=none"),
    )
    assert {entry: entry.stat().st_mtime_ns for entry in (root, *root.rglob("*"))} == before
    assert np.isfinite(read_table(run.history)["loss"].dropna()).all()
    assert run.read_summary().scores["val"].per_class["never"]["dice"] is None
    segmenter = segexp.load_run(run.path)
    predicted = segmenter.predict(path)
    assert set(predicted.flat) == {0, 1, 200}
    assert np.mean(predicted == labels) > 0.97
    for axes in ("RAS", "SPL"):
        turned = nib.load(save(tmp_path / "expected.nii", predicted, axes=axes)).dataobj
        other = save(tmp_path / "other.nii", image, axes=axes)
        np.testing.assert_array_equal(segmenter.predict(other), turned)


def test_hippocampus_needs_only_its_root(real_data):
    dataset = opened(real_data / "Task04_Hippocampus")
    assert [len(dataset.cases(split)) for split in ("train", "val", "test")] == [48, 12, 0]
    plan = dataset.plan
    assert plan.class_names == ["Anterior", "Posterior"]
    assert (plan.slice_axis, plan.spacing_mm, plan.intensity[0].method) == ("axial", 1, "zscore")
