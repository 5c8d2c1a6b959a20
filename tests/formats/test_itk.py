from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from data.generated_scans import AFFINE, describe, opened, refusal, save, scan
from formats.generated_files import all_labels, evaluated, save_itk, save_run_record, save_slicer

from segexp import evaluate
from segexp.data.scans import file_stamps, read_image, read_labels
from segexp.errors import UserError
from segexp.volumes.formats import read_note, write_volume

OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2) * (2, 3, 8), (5, -7, 9))


def geometry(path):
    image = sitk.ReadImage(path)
    return [*image.GetSize(), *image.GetSpacing(), *image.GetOrigin(), *image.GetDirection()]


def block(*ranges):
    mask = np.zeros((20, 24, 4), np.uint8)
    mask[tuple(slice(*one) for one in ranges)] = 1
    return mask


LUNG, HEART, BALL = (
    block((2, 8), (2, 20)),
    block((12, 18), (4, 10)),
    block((5, 10), (8, 12), (1, 3)),
)


@pytest.mark.parametrize(
    ("name", "result"), [("a.nrrd",) * 2, ("a.nhdr", "b.nrrd"), ("a.mhd", "b.mha")]
)
@pytest.mark.parametrize("channels", [(), (2,)])
def test_geometry_goes_in_and_comes_back_without_the_headers_text(name, result, channels):
    array = np.random.default_rng(0).random((5, 6, 7, *channels), np.float32)
    volume = read_image([save_itk(name, array, OBLIQUE, patient="a name")])
    np.testing.assert_allclose(volume.affine, OBLIQUE, atol=1e-6)
    np.testing.assert_array_equal(np.moveaxis(volume.array, 0, -1).squeeze(), array)
    sliced = volume.sliced("coronal")
    write_volume(path := Path("out", result), sliced.array, sliced, "a note")
    assert geometry(path) == pytest.approx(geometry(name))
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(path)), array.swapaxes(0, 2)
    )
    assert read_note(path) == "a note"
    assert b"a name" not in path.read_bytes()


@pytest.mark.parametrize("shape", [(6, 5), (3, 7, 6, 5)])
def test_two_and_four_axes_come_back(shape):
    array = np.random.default_rng(0).random(shape, np.float32)
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing((2, 3, 4, 1)[: len(shape)])
    sitk.WriteImage(image, "a.nrrd")
    volume = read_image([Path("a.nrrd")]).sliced("coarsest")
    np.testing.assert_array_equal(volume.array.squeeze(), array)
    assert volume.spacing_mm[1:] == (3, 2)
    write_volume(Path("b.nrrd"), volume.array, volume)
    np.testing.assert_array_equal(read_image([Path("b.nrrd")]).sliced("axial").array, volume.array)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_cut_and_absurd_files_are_refused_by_name(name):
    whole = save_itk(name, scan()[0], AFFINE).read_bytes()
    for content in (b"", whole[:60], whole[:-50]):
        Path(name).write_bytes(content)
        with pytest.raises(UserError, match=f"{name} is truncated"):
            read_image([Path(name)])
    for side, message in ((30000, "the limit is"), (1000, "too small for its")):
        Path(name).write_bytes(whole.replace(b"20 24 4", b"%d %d %d" % (side, side, side)))
        with pytest.raises(UserError, match=message):
            read_image([Path(name)])


def test_a_bare_array_in_nrrd_has_no_geometry():
    header = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 4 3 2\nencoding: raw\n\n"
    Path("a.nrrd").write_bytes(header + bytes(range(24)))
    volume = read_image([Path("a.nrrd")]).sliced("coarsest")
    assert not volume.has_geometry
    np.testing.assert_array_equal(volume.array[0], np.arange(24).reshape(2, 3, 4))


def test_a_change_to_detached_voxels_is_noticed():
    before = file_stamps([save_itk("a.mhd", scan()[0], AFFINE)])
    Path("a.raw").write_bytes(scan(1)[0].tobytes() + b" ")
    assert file_stamps([Path("a.mhd")]) != before


def test_a_cropped_segmentation_is_put_back_in_its_place():
    image = read_image([save(Path("image.nii"), scan()[0], OBLIQUE, axes="SLP")])
    corner = OBLIQUE @ nib.affines.from_matvec(np.eye(3), (4, 7, 1))
    path = save_slicer("a.seg.nrrd", BALL[4:11, 7:13, 1:3], corner, {"ball": (0, 1)})
    labels = read_labels(path, like=image)
    np.testing.assert_array_equal(labels.reoriented("RAS").array[0], BALL)
    assert labels.segments == {1: {"ball"}}
    beyond = OBLIQUE @ nib.affines.from_matvec(np.eye(3), (15, 7, 1))
    with pytest.raises(UserError, match="has labels outside image"):
        read_labels(save_slicer(path, BALL[4:11, 7:13, 1:3], beyond, {"ball": (0, 1)}), like=image)


def write_segmented(root, with_ball):
    """Each file numbers its segments in its own way."""
    for seed in range(5):
        lung, heart = (1, 2) if seed % 2 else (7, 1)
        segments = {"Lung": (0, lung), "heart": (0, heart)} | (
            {"ball": (1, 1)} if with_ball else {}
        )
        layers = np.stack([LUNG * lung + HEART * heart, BALL], -1)
        save_itk(root / f"c{seed}.nrrd", scan(seed)[0], AFFINE)
        save_slicer(
            root / f"c{seed}.seg.nrrd", layers if with_ball else layers[..., 0], AFFINE, segments
        )
    return root


def test_segments_are_matched_by_name_across_files(tmp_path):
    dataset = opened(write_segmented(tmp_path, with_ball=False))
    assert dataset.plan.classes == {1: "heart", 2: "Lung"}
    for labels in all_labels(dataset).values():
        np.testing.assert_array_equal(labels.array[0], HEART + 2 * LUNG)
    describe(tmp_path, labels={"lung": 5, "heart": 9})
    np.testing.assert_array_equal(all_labels(opened(tmp_path))["c0"].array[0], 9 * HEART + 5 * LUNG)
    describe(tmp_path, labels={"lung": 5})
    assert "c0.seg.nrrd holds 'heart', which is no declared class" in refusal(tmp_path)


def test_a_description_can_unite_segments_under_one_name(tmp_path):
    root = write_segmented(tmp_path / "truth", with_ball=True)
    describe(root, labels={"lesion": ["LUNG", "ball"], "heart": 1})
    dataset = opened(root)
    assert (dataset.plan.classes, dataset.plan.regions) == ({1: "heart", 2: "lesion"}, {})
    for name, labels in all_labels(dataset).items():
        np.testing.assert_array_equal(labels.array[0], HEART + 2 * (LUNG | BALL))
        save(Path(f"pred/{name}.nii"), LUNG | BALL)
    save_run_record("pred", {1: "lesion"})
    assert evaluated()[["class", "dice"]].to_numpy().tolist() == [["lesion", 1]] * 5


def test_numbered_maps_among_named_ones_need_a_description(tmp_path):
    (write_segmented(tmp_path, with_ball=False) / "c0.seg.nrrd").unlink()
    save(tmp_path / "c0_seg.nii", LUNG + 2 * HEART)
    assert "c0_seg.nii numbers its classes" in refusal(tmp_path)
    describe(tmp_path, labels={"lung": 1, "heart": 2})
    for labels in all_labels(opened(tmp_path)).values():
        np.testing.assert_array_equal(labels.array[0], LUNG + 2 * HEART)


def test_overlapping_segments_are_regions_that_stay_whole(tmp_path):
    dataset = opened(write_segmented(tmp_path, with_ball=True))
    labels, regions = all_labels(dataset)["c1"].array[0], dataset.plan.regions
    for name, mask in (("Lung", LUNG), ("heart", HEART), ("ball", BALL)):
        np.testing.assert_array_equal(np.isin(labels, regions[name]), mask)
    alone = opened(tmp_path, classes=["ball"])
    assert (alone.plan.class_names, alone.plan.regions) == (["ball"], {})
    np.testing.assert_array_equal(all_labels(alone)["c1"].array[0], BALL)
    assert "Did you mean 'heart'" in refusal(tmp_path, classes=["hart"])


def test_evaluate_matches_a_runs_classes_or_given_ones_to_segments(tmp_path, capsys):
    dataset = opened(write_segmented(tmp_path / "truth", with_ball=True))
    for name, labels in all_labels(dataset).items():
        save(Path(f"pred/{name}.nii"), labels.array[0])
        save(Path(f"other/{name}.nii"), LUNG * 2 + HEART)
    save_run_record("pred", dataset.plan.classes)
    rows = evaluated()
    assert (set(rows["class"]), set(rows.dice)) == ({"Lung", "heart", "ball"}, {1})
    assert evaluate.main(["pred=other", "truth=truth"]) != 0
    assert "Say which is which" in capsys.readouterr().err
    rows = evaluated("classes=[heart,lung]", pred="other")
    assert (set(rows["class"]), set(rows.dice)) == ({"lung", "heart"}, {1})


def test_real_files_equal_simpleitks_own_conversion(real_data):
    for name in ("CTChest4.nrrd", "breast1_image.nrrd", "3DCT_lung_baseline_small.mha"):
        sitk.WriteImage(sitk.ReadImage(real_data / "nrrd" / name), "a.nii")
        ours, theirs = read_image([real_data / "nrrd" / name]), nib.load("a.nii")
        np.testing.assert_array_equal(ours.array[0], theirs.dataobj)
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)


def test_a_real_overlapping_segmentation_keeps_every_voxel(real_data):
    patterns = {"images": "CTChest4.nrrd", "labels": "SegmentationOverlapping.seg.nrrd"}
    dataset = opened(real_data / "nrrd", split="overfit", **patterns)
    layers = sitk.GetArrayFromImage(sitk.ReadImage(real_data / "nrrd" / patterns["labels"])).T
    labels, regions = all_labels(dataset)["CTChest4"].array[0], dataset.plan.regions
    assert len(regions) == 8
    np.testing.assert_array_equal(np.isin(labels, regions["overlapping sphere"]), layers[1])
    np.testing.assert_array_equal(np.isin(labels, regions["right lung"]), layers[0] == 5)
