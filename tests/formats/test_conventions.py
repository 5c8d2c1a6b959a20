"""Ways of saving masks, arrays, names and descriptions that other tools' users have reported."""

from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
from data.generated_scans import contents, describe, opened, refusal, save, scan, write_plain
from formats.generated_files import all_labels, disc, evaluated, made, save_picture
from PIL import Image
from scipy import ndimage

from segexp import check, evaluate
from segexp.cli.compose import configure
from segexp.data.conventions.names import patients_of, phases_of
from segexp.data.scans import read_image, read_labels
from segexp.errors import UserError
from segexp.studies.sweep_files import read_sweep
from segexp.typed_files import read_json, read_yaml
from segexp.volumes.formats import read_volume, write_volume


def ball(seed):
    image, mask = disc(seed)
    return np.repeat(image[..., None], 4, 2), np.repeat(mask[..., None], 4, 2).astype(np.uint8)


def grouped(cases):
    return patients_of({case: Path(case) for case in cases})


def write_masks(root, alter):
    for seed in range(6):
        image, mask = ball(seed)
        save(root / f"images/c{seed}.nii.gz", image)
        save(root / f"labels/c{seed}.nii.gz", alter(mask, seed))
    return root


@pytest.mark.parametrize(
    "channels", [{"PET": "PT", "CT": "CT"}, {"1": "CT", "0": "PT"}, ["PT", "CT"]]
)
def test_channels_by_name_are_in_the_files_order(tmp_path, channels):
    for seed in range(5):
        image, labels = scan(seed)
        ct = image - 100
        ct[-5:] = -1000
        save(tmp_path / f"imagesTr/c{seed}_0000.nii.gz", image)
        save(tmp_path / f"imagesTr/c{seed}_0001.nii.gz", ct)
        save(tmp_path / f"labelsTr/c{seed}.nii.gz", labels)
    describe(tmp_path, channel_names=channels, labels={"background": 0, "a": 1, "b": 2})
    dataset = opened(tmp_path)
    assert dataset.description.modalities == ("pt", "ct")
    assert [one.method for one in dataset.plan.intensity] == ["zscore", "window"]


def test_a_description_gives_the_name_regions_and_ignore_label(tmp_path):
    root = write_plain(tmp_path / "blocks", ids=(1, 2, 9))
    assert opened(root).plan.dataset == "blocks"
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 9}
    describe(root, name="Tumours", labels=labels, regions_class_order=[1, 2])
    plan = opened(root).plan
    assert (plan.dataset, plan.ignore_label) == ("Tumours", 9)
    assert plan.regions == {"whole": (1, 2), "core": (2,)}

    swapped = scan(0, ids=(2, 1, 1))[1]  # and what is ignored is marked too
    save(Path("pred/a.nii.gz"), swapped)
    rows = evaluated("subset=true", truth=root / "labels")
    assert dict(rows[["class", "dice"]].to_numpy()) == {"whole": 1, "core": 0}


def test_masks_of_1_and_of_255_are_named_and_once_declared_are_one_class(tmp_path):
    mixed = write_masks(tmp_path / "mixed", lambda mask, seed: mask * (255 if seed % 2 else 1))
    message = refusal(mixed)
    assert all(words in message for words in ("0/1", "c0.nii.gz", "0/255", "c1.nii.gz"))
    clean = write_masks(tmp_path / "clean", lambda mask, _: mask)
    for root in (mixed, clean):
        describe(root, name="lesions", labels={"lesion": 1})
    assert contents(opened(mixed)) == contents(opened(clean))


def test_1_and_255_stay_two_classes_where_a_file_has_both(tmp_path):
    assert list(opened(write_plain(tmp_path, ids=(1, 255))).plan.classes) == [1, 255]
    describe(tmp_path, labels={"lesion": 1})
    assert "undeclared label value 255" in refusal(tmp_path)


def test_evaluate_takes_1_and_255_as_one_class(capsys):
    for seed in range(2):
        save(Path(f"pred/c{seed}.nii"), ball(seed)[1])
        save(Path(f"truth/c{seed}.nii"), ball(seed)[1] * 255)
    assert evaluated().dice.tolist() == [1, 1]
    save(Path("truth/c0.nii"), ball(0)[1])
    assert evaluate.main(["pred=pred", "truth=truth"]) != 0
    assert "others 0/255" in capsys.readouterr().err
    assert evaluated("classes=[lesion]").dice.tolist() == [1, 1]


def test_grey_edges_are_cut_at_half_and_named(tmp_path, capsys):
    root = write_masks(
        tmp_path / "data", lambda mask, _: ndimage.uniform_filter(mask * 255, (5, 5, 1))
    )
    dataset = opened(root)
    assert list(dataset.plan.classes) == [255]
    found = all_labels(dataset)["c0"].array[0] > 0
    assert np.mean(found != ball(0)[1]) < 0.003
    assert check.main(["data=folder", f"data.root={root}", "tiles=0"]) == 0
    assert "interpolation" in "".join(capsys.readouterr())
    save(Path("pred/c0.nii"), found.astype(np.uint8))
    assert evaluated("subset=true", truth=root / "labels").dice.tolist() == [1]
    assert "interpolation" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("scale", [0.5, 0.7, 2, 5])
def test_any_interpolation_gives_two_values_and_about_the_same_area(method, scale):
    mask = disc(shape=(60, 60))[1]
    size = (round(60 * scale),) * 2
    Image.fromarray(mask).convert("L").resize(size, Image.Resampling[method]).save("mask.png")
    labels = read_labels(Path("mask.png")).array
    assert set(np.unique(labels)) == {0, 255}
    assert np.mean(labels > 0) == pytest.approx(mask.mean(), rel=0.06)


@pytest.mark.parametrize("quality", [30, 75, 100])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_mask_is_the_mask(quality, mode):
    mask = disc()[1]
    labels = read_labels(save_picture("mask.jpg", mask, mode, quality=quality))
    np.testing.assert_array_equal(labels.array[0, 0], mask * 255)


def test_interpolated_masks_of_several_classes_and_images_are_refused():
    two = np.pad(np.repeat([[120, 255]], 20, 0).repeat(12, 1), 9).astype(np.uint8)
    Image.fromarray(two).resize((151, 133), Image.Resampling.BILINEAR).save("two.png")
    Image.fromarray(two).resize((84, 76), Image.Resampling.BILINEAR).save("doubled.png")
    red = Image.fromarray(disc()[1][..., None] * np.uint8([255, 0, 0]))
    red.resize((96, 80), Image.Resampling.BILINEAR).save("red.png")
    others = save_picture("image.png", disc()[0]), save_picture("two.jpg", two)
    for path in (*map(Path, ("two.png", "doubled.png", "red.png")), *others):
        with pytest.raises(UserError, match=rf"{path.name} holds \d+ (shades|col).*interpolation"):
            read_labels(path)


def test_real_classes_with_high_ids_are_left_alone():
    rng = np.random.default_rng(0)
    specks = np.zeros((100, 100), np.uint8)
    specks[::6, ::6].flat[:250] = range(6, 256)
    tiles = rng.choice([0, 60, 120, 180, 255], (8, 8)).astype(np.uint8).repeat(3, 0).repeat(3, 1)
    outlined = ndimage.binary_dilation(disc()[1]) * np.uint8(128) + disc()[1] * np.uint8(127)
    scribbles = np.where((specks > 0) & (specks < 40), specks, 255).astype(np.uint8)
    for labels in (specks, tiles, outlined, scribbles):
        np.testing.assert_array_equal(
            read_labels(save_picture("a.png", labels)).array[0, 0], labels
        )


@pytest.mark.parametrize(("highest", "dtype"), [(4, "u1"), (117, "u1"), (13, "i1"), (2035, "i2")])
def test_labels_stored_through_a_slope_are_whole_again(highest, dtype):
    labels = np.resize(np.arange(highest + 1), (50, 50, 2))
    nib.save(nib.Nifti1Image(labels.astype(float), np.eye(4), dtype=dtype), "a.nii")
    assert nib.load("a.nii").dataobj.slope != 1
    np.testing.assert_array_equal(read_labels(Path("a.nii")).array[0], labels)


def test_interpolated_labels_stored_through_a_slope_are_still_refused():
    nib.save(nib.Nifti1Image(np.array([[0, 1.4], [3, 4]]), np.eye(4), dtype="u1"), "a.nii")
    with pytest.raises(UserError, match=r"label value 1\.39.*interpolation"):
        read_labels(Path("a.nii"))


def with_spacings(path, sform, pixdim, shape=(8, 8, 3)):
    image = nib.Nifti1Image(np.ones(shape, np.uint8), sform)
    image.header["pixdim"][1:4] = pixdim
    nib.save(nib.Nifti1Image(image.dataobj, None, image.header), made(path))
    return Path(path)


def test_two_spacings_in_one_header_are_both_named(capsys):
    for folder in ("pred", "truth"):
        with_spacings(f"{folder}/a.nii", np.diag([1.5, 1.5, 4, 1]), (0.75, 0.75, 2))
    assert evaluate.main(["pred=pred", "truth=truth"]) != 0
    assert "1.5 x 1.5 x 4 mm in its sform and 0.75 x 0.75 x 2 mm" in capsys.readouterr().err
    with pytest.raises(UserError, match="two voxel spacings"):
        read_image([with_spacings("a.nii", np.diag([1, 1, 5, 1]), (1, 1, 2.5))])


def test_headers_that_only_seem_to_disagree_are_read():
    tilted = np.diag([0.5, 0.5, 4, 1])
    tilted[1, 2] = 1.4
    assert read_image([with_spacings("a.nii", tilted, (0.5, 0.5, 4))]).spacing_mm == (0.5, 0.5, 4)
    flat = with_spacings("b.nii", np.diag([2, 2, 1, 1]), (2, 2, 7), shape=(8, 8, 1))
    assert read_image([flat]).spacing_mm == (2, 2, 7)


def test_slices_last_give_the_result_of_slices_first(tmp_path):
    for seed in range(5):
        for key, array in zip(
            ("image", "label"), scan(seed, shape=(40, 48, 4 + seed)), strict=True
        ):
            np.savez(made(f"last/{key}s/c{seed}.npz"), **{key: array})
            np.savez(made(f"first/{key}s/c{seed}.npz"), **{key: np.moveaxis(array, 2, 0)})
    for root in ("first", "last"):
        describe(tmp_path / root, name="blocks", labels={"a": 1, "b": 2})
    assert contents(opened("last")) == contents(opened("first"))
    assert set(evaluated(pred="first/labels", truth="last/labels").dice) == {1}


@pytest.mark.parametrize(
    ("stored", "sliced"),
    [
        ((216, 256, 10), (10, 216, 256)),
        ((128, 128, 100), (100, 128, 128)),
        ((10, 216, 256), (10, 216, 256)),
        ((300, 128, 128), (300, 128, 128)),
        ((35, 35, 50), (35, 35, 50)),
    ],
)
def test_arrays_are_written_back_in_their_own_order(stored, sliced):
    array = np.arange(np.prod(stored)).reshape(stored).astype(np.uint8)
    with h5py.File("in.h5", "w") as file:
        file["image"] = array
    volume = read_volume(Path("in.h5")).sliced("axial")
    assert volume.shape == sliced
    write_volume(Path("out.npz"), volume.array, volume)
    np.testing.assert_array_equal(np.load("out.npz")["label"], array)


@pytest.mark.parametrize(
    "scans",
    [
        ("patient00{}_ED", "patient00{}_ES"),
        ("sub-0{}_ses-pre_T1w", "sub-0{}_ses-02_T1w"),
        ("sub-0{}/ses-1/anat", "sub-0{}/ses-2/anat"),
        ("patient000{}_2CH_ED", "Patient000{}_4CH_ES"),
        ("case{}_day20_slice_0001", "case{}_day0_slice_0144"),
        ("BraTS-GLI-0000{}-000", "BraTS-GLI-0000{}-001"),
        ("P{}_baseline", "P{}_followup2"),
        ("OAS2_000{}_MR1", "OAS2_000{}_MR2"),
        ("{}_left", "{}_right"),
        ("p{}", "p{}-visit2"),
        ("STS_00{}/CT", "STS_00{}/MR_T1"),
    ],
)
def test_common_names_for_one_patients_scans(scans):
    patients = grouped([name.format(number) for number in (1, 2) for name in scans])
    first, second, third, fourth = patients.values()
    assert first == second != third == fourth


@pytest.mark.parametrize(
    "name",
    ["case_000{}", "ct_slice_{}", "ct_scan_0{}", "MCUCXR_000{}_0", "benign ({})", "sub-{}_T1w"],
)
def test_other_names_are_patients_of_their_own(name):
    cases = [name.format(number) for number in range(3)]
    assert list(grouped(cases).values()) == cases


@pytest.mark.parametrize(
    ("path", "patients"),
    [("TCGA_{0}/TCGA_{0}_{1}", 5), ("Patient {0}/masks/{1}{0}", 5), ("batch{0}/{1}{0}", 10)],
)
def test_a_patients_own_folder_keeps_its_files_together(path, patients):
    files = [Path(path.format(number, part)) for number in range(5) for part in (11, 12)]
    assert len(set(patients_of({file.name: file for file in files}).values())) == patients


def test_two_views_of_one_heart_get_no_phases():
    assert phases_of(grouped(["patient1_2CH_ED", "patient1_4CH_ED"])) == {}


@pytest.mark.parametrize("suffix", ["", "_label", "-seg", "_gt"])
def test_train_and_evaluate_agree_on_cases_patients_and_phases(tmp_path, suffix):
    names = [f"patient{number:03d}_{phase}" for number in range(5) for phase in ("ED", "ES")]
    root = write_plain(tmp_path / "data", names)
    for name in names:
        save(Path(f"pred/{name}.nii"), scan()[1])
        (root / f"labels/{name}.nii.gz").rename(root / f"labels/{name}{suffix}.nii.gz")
    for fold in range(5):
        first, second = opened(root, fold=fold).cases("val")
        assert (first.name, second.name) == (f"{first.patient}_ED", f"{first.patient}_ES")
    rows = evaluated(truth=root / "labels")[["case", "patient", "phase"]].drop_duplicates()
    cases = opened(root).cases("all")
    assert rows.to_numpy().tolist() == [[case.name, case.patient, case.phase] for case in cases]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("axes:\n  skip: [none, repeat]\nfixed:\n  optim.lr: 1\nfixed:\n  seed: 5\n", "fixed"),
        ("axes:\n  skip: [none, repeat]\nfixed: {optim.lr: 1}\nFixed: {seed: 5}\n", "fixed"),
        ("axes:\n  skip: [none, repeat]\n  'skip': [none]\n", "skip"),
    ],
)
def test_a_repeated_key_in_a_sweep_is_refused(text, key):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(UserError, match=f"sweep.yaml repeats the key '{key}'"):
        read_sweep("sweep.yaml")


def test_a_repeated_key_in_a_description_a_split_or_a_config_is_refused(tmp_path):
    root = write_plain(tmp_path / "data")
    Path("split.json").write_text('[{"train": ["a"], "val": ["b"], "train": ["c"]}]')
    assert "split.json repeats the key 'train'" in refusal(root, split="split.json")
    (root / "dataset.json").write_text('{"labels": {"a": 1, "a": 2}}')
    assert "dataset.json repeats the key 'a'" in refusal(root)
    made("conf/optim/mine.yaml").write_text("name: adam\nlr: 0.1\nlr: 0.2\n")
    with pytest.raises(UserError, match=r"mine\.yaml.*duplicate key lr"):
        configure("optim=mine", config_dir="conf")


def test_merges_aliases_and_keys_in_other_mappings_are_no_repeats():
    Path("a.yaml").write_text("a: &base {x: 1, X: 2}\nb: {<<: *base, x: 3}\n")
    assert read_yaml(Path("a.yaml"))["b"] == {"x": 3, "X": 2}
    Path("a.json").write_text('{"a": {"a": 1}, "b": {"a": 2}}')
    assert read_json(Path("a.json"))["b"] == {"a": 2}
