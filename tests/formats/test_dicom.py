import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import highdicom
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from data.generated_scans import AFFINE, opened, refusal, save, scan
from formats.generated_files import (
    IDENTIFYING,
    all_labels,
    disc,
    evaluated,
    instance,
    rtstruct,
    save_dicom,
    save_itk,
    save_picture,
    series,
)
from matplotlib.path import Path as Polygon
from pydicom import uid
from pydicom.sr.codedict import codes
from scipy.spatial.transform import Rotation

import segexp
from segexp import check, predict
from segexp.data.scans import read_image, read_labels
from segexp.errors import UserError
from segexp.inference.listing import find_scans
from segexp.volumes.dicom.labels import fill_contours
from segexp.volumes.volume import aligned_to

IMAGE = scan()[0].astype(np.int16)
TUMOUR = ((3, 9), (4, 12), (1, 3))
BODY = ((1, 19), (1, 23), (0, 4))


def scans_in(folder):
    problems = []
    scans = find_scans(Path(folder), 1, Path("out"), problems)
    assert problems == []
    return {one.name: read_image(one.files) for one in scans}


def box(ranges):
    mask = np.zeros(IMAGE.shape, bool)
    mask[tuple(slice(*one) for one in ranges)] = True
    return mask


def moved(affine, *voxels):
    return affine @ nib.affines.from_matvec(np.eye(3), voxels)


def new_uids():
    return {"SeriesInstanceUID": uid.generate_uid()}


def test_mixed_series_are_told_apart_ordered_and_rescaled(caplog):
    ct = series(IMAGE - 1000, AFFINE, intercept=-1024, SeriesNumber=2)
    for one in ct:
        one.InstanceNumber = 7  # which must not matter
    localiser = series(IMAGE[..., :1], AFFINE[:, [0, 2, 1, 3]], SeriesNumber=2)
    localiser[0].SeriesInstanceUID = ct[0].SeriesInstanceUID
    report = instance(uid.BasicTextSRStorage, Modality="SR")
    save_dicom("in", [*ct, ct[1], *localiser, *series(IMAGE * 2, AFFINE, SeriesNumber=5), report])
    Path("in/notes.txt").write_text("not DICOM")
    found = scans_in("in")
    assert sorted(found) == ["in_series2", "in_series5"]
    np.testing.assert_array_equal(found["in_series2"].array[0], IMAGE - 1000)
    np.testing.assert_array_equal(found["in_series5"].array[0], IMAGE * 2)
    np.testing.assert_allclose(found["in_series2"].affine, AFFINE)
    assert "Left out 1 of series 2" in caplog.text


def test_a_series_may_be_spread_over_folders_copied_or_named_by_one_file():
    slices = series(IMAGE, AFFINE)
    save_dicom("spread/ct/0", slices[:2])
    save_dicom("spread/ct/1", slices[2:])
    save_dicom("copies/a", slices)
    first, *_ = save_dicom("copies/b", slices)
    for source, names in (("spread", ["ct"]), ("copies", ["a", "b"]), (first, ["b"])):
        found = scans_in(source)
        assert list(found) == names
        assert all(np.array_equal(one.array[0], IMAGE) for one in found.values())


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEG2000Lossless, uid.JPEGLSLossless])
def test_compressed_series_give_the_same_values(syntax):
    image = np.tile(IMAGE, (3, 3, 1))
    slices = series(image, AFFINE)
    for one in slices:
        one.compress(syntax)
    np.testing.assert_array_equal(read_image(save_dicom("in", slices)).array[0], image)


def test_an_enhanced_file_equals_its_slices():
    slices = series(IMAGE - 900, AFFINE, -1024, Modality="CT", ImageType=["ORIGINAL", "PRIMARY"])
    for one in slices:
        one.ImageType.append("AXIAL")
        one.ReferringPhysicianName = ""
    names = {"series_number": 3, "instance_number": 1, "sop_instance_uid": uid.generate_uid()}
    enhanced = highdicom.legacy.LegacyConvertedEnhancedCTImage(
        slices, series_instance_uid=uid.generate_uid(), **names
    )
    save_dicom("in", [enhanced])
    (volume,) = scans_in("in").values()
    np.testing.assert_array_equal(volume.array[0], IMAGE - 900)
    np.testing.assert_allclose(volume.affine, AFFINE)


def test_tilt_gaps_and_damage_are_refused_by_name():
    tilted = AFFINE.copy()
    tilted[1, 2] = 2
    with pytest.raises(UserError, match=r"tilted/IM\d has a gantry tilt.* 18\.4 degrees"):
        read_image(save_dicom("tilted", series(IMAGE, tilted)))
    first, second, _, fourth = paths = save_dicom("in", series(IMAGE, AFFINE))
    with pytest.raises(UserError, match=r"uneven gaps or missing slices \(6 to 12 mm\)"):
        read_image([first, second, fourth])
    whole = second.read_bytes()
    for length in (0, 140, 700, len(whole) - 9):
        second.write_bytes(whole[:length])
        with pytest.raises(UserError, match=second.name):
            read_image(paths)


def test_an_absurd_size_is_refused_before_decoding():
    slices = series(IMAGE, AFFINE)
    for one in slices:
        one.Rows = one.Columns = 30000
    with pytest.raises(UserError, match="the limit is"):
        read_image(save_dicom("in", slices))


@pytest.mark.parametrize(("library", "extra"), [("pydicom", "dicom"), ("SimpleITK", "itk")])
def test_a_missing_library_is_named_once_with_its_install_command(monkeypatch, library, extra):
    save_dicom("dicom", series(IMAGE, AFFINE))
    save_itk("itk/a.nrrd", IMAGE, AFFINE)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=rf"^This needs {library}.*pip install '.\[{extra}\]'$"):
        scans_in(extra)


def test_a_cines_series_become_one_scan_and_other_views_are_left_out(caplog):
    cine = IMAGE[..., None] + np.arange(6, dtype=np.int16)
    exam = {"FrameOfReferenceUID": uid.generate_uid()}

    def save_slice(number, frames, affine):
        fields = exam | new_uids() | {"SeriesNumber": number}
        images = [
            series(frames[..., [t]], affine, TriggerTime=30 * t, **fields)[0] for t in range(6)
        ]
        save_dicom(f"heart/Se{number}", images)

    save_slice(1, cine[:, :, 2] * 0, moved(AFFINE, 0, 0, 2))  # taken again as series 3
    for number, z in enumerate((3, 2, 1, 0), start=2):
        save_slice(number, cine[:, :, z], moved(AFFINE, 0, 0, z))
    save_slice(9, cine[:, :, 0], AFFINE[:, [0, 2, 1, 3]])
    (name, volume), *others = scans_in("heart").items()
    assert (name, others) == ("heart", [])
    np.testing.assert_array_equal(np.moveaxis(volume.array, 0, -1), cine)
    np.testing.assert_allclose(volume.affine, AFFINE)
    assert "series 9 in heart/Se9: it is not parallel" in caplog.text
    assert "series 1 in heart/Se1: series 3" in caplog.text


def test_a_radiograph_is_a_picture_with_bone_bright():
    pixels = disc()[0]
    film = instance(uid.ComputedRadiographyImageStorage, Modality="CR")
    film.set_pixel_data(255 - pixels, "MONOCHROME1", 8)
    save_dicom("in", [film])
    (found,) = find_scans(Path("in"), 1, Path("out"), [])
    assert found.file_name == "IM0.png"
    np.testing.assert_array_equal(read_image(found.files).array[0, 0], pixels)


def test_single_slices_pair_with_masks_drawn_as_pictures():
    for seed in range(5):
        pixels, mask = disc(seed)
        (path,) = save_dicom("images", series(pixels.T[..., None], AFFINE, PatientID=f"{seed}"))
        path.rename(f"images/c{seed}.dcm")
        save_picture(f"masks/c{seed}.png", mask)
    labels = all_labels(opened("."))["c3"].sliced("coarsest")
    np.testing.assert_array_equal(labels.array[0, 0] > 0, disc(3)[1])
    assert labels.spacing_mm == (6, 1.5, 1.5)


def test_contours_are_filled_as_matplotlib_finds_their_insides():
    rng, centres = np.random.default_rng(0), np.indices((20, 30)).reshape(2, -1).T
    for _ in range(50):
        contours = [rng.uniform(-5, 35, (rng.integers(3, 9), 2)) for _ in range(rng.integers(1, 4))]
        inside = sum(Polygon(contour).contains_points(centres) for contour in contours) % 2
        np.testing.assert_array_equal(fill_contours(contours, (20, 30)).ravel(), inside)


@pytest.mark.parametrize("axes", ["LPS", "SAR"])
def test_an_rtstruct_gives_its_holes_and_overlaps_on_any_orientation(axes):
    hole = ((12, 15), (12, 15), (0, 2))
    structures = rtstruct(series(IMAGE, AFFINE), AFFINE, {"Body": [BODY, hole], "GTV": [TUMOUR]})
    (path,) = save_dicom("in", [structures])
    like = read_image([save(Path("a.nii"), IMAGE, axes=axes)])
    labels = read_labels(path, like=like).reoriented("LPS")
    for name, expected in (("Body", box(BODY) & ~box(hole)), ("GTV", box(TUMOUR))):
        values = [value for value, names in labels.segments.items() if name in names]
        np.testing.assert_array_equal(np.isin(labels.array[0], values), expected)
    for shift, message in ((0.5, "not drawn on the slices"), (50, "lies outside")):
        other = read_image([save(Path("b.nii"), IMAGE, moved(AFFINE, 0, 0, shift))])
        with pytest.raises(UserError, match=message):
            read_labels(path, like=other)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_written_by_highdicom_is_put_on_its_scan(kind):
    slices = series(IMAGE, AFFINE, ReferringPhysicianName="")
    labels = box(TUMOUR) * np.uint8(1) + box(((12, 18), (2, 6), (1, 2))) * np.uint8(2)
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in ((1, "tumour"), (2, "node"))
    ]
    device = {"manufacturer": "a", "manufacturer_model_name": "b", "software_versions": "1"}
    uids = {key: uid.generate_uid() for key in ("series_instance_uid", "sop_instance_uid")}
    numbers = {"series_number": 9, "instance_number": 1, "device_serial_number": "1"}
    seg = highdicom.seg.Segmentation(slices, labels.T, kind, described, **device, **uids, **numbers)
    save_dicom("data/a", [*slices, seg])
    dataset = opened("data", split="overfit")
    assert dataset.plan.classes == {1: "tumour", 2: "node"}
    np.testing.assert_array_equal(all_labels(dataset)["a"].array[0], labels)


def write_export(root, patients=range(5)):
    for number, patient in enumerate(patients):
        image = np.random.default_rng(number).normal(100, 5, IMAGE.shape) + 100 * box(TUMOUR)
        name = IDENTIFYING["PatientName"] + "^" * (number % 2)
        identity = {"PatientID": f"{IDENTIFYING['PatientID']}{patient}", "PatientName": name}
        slices = series(image, AFFINE, **identity)
        save_dicom(root / f"exam{number}/images", slices)
        structures = rtstruct(slices, AFFINE, {"Body": [BODY], "GTV": [TUMOUR]})
        save_dicom(root / f"exam{number}/plan", [structures], "RS")
    return root


def test_scans_of_one_patient_by_their_headers_stay_together(tmp_path):
    dataset = opened(write_export(tmp_path, patients=[0, 1, 2, 0, 3, 4]))
    patients = [case.patient for case in dataset.cases("all")]
    assert len(set(patients)) == 5
    assert patients[0] == patients[3]


def test_a_faulty_structure_that_is_not_wanted_does_no_harm():
    slices, couch = series(IMAGE, AFFINE), ((1, 5), (1, 5), (50, 52))
    save_dicom("data/a", [*slices, rtstruct(slices, AFFINE, {"Couch": [couch], "GTV": [TUMOUR]})])
    assert "'Couch' lies outside" in refusal("data", split="overfit")
    labels = all_labels(opened("data", split="overfit", classes=["GTV"]))
    np.testing.assert_array_equal(labels["a"].array[0], box(TUMOUR))


def test_contours_go_to_the_series_they_name_whatever_they_are_called():
    for name, other, boxes in (("a", "b", [TUMOUR]), ("b", "a", [BODY])):
        slices = series(IMAGE, AFFINE)
        save_dicom(f"images/{name}", slices)
        (path,) = save_dicom("labels", [rtstruct(slices, AFFINE, {"GTV": boxes})])
        path.rename(f"labels/{other}.dcm")
    labels = all_labels(opened(".", split="overfit"))
    np.testing.assert_array_equal(labels["a"].array[0], box(TUMOUR))


def test_an_export_goes_through_every_verb_and_nothing_names_the_patient(
    tmp_path, monkeypatch, capfd, recwarn
):
    monkeypatch.setenv("SEGEXP_CACHE", str(tmp_path / "cache"))
    data = ("data=folder", f"data.root={write_export(tmp_path / 'export')}", "data.classes=[gtv]")
    assert check.main([*data, "tiles=2"]) == 0
    run = segexp.fit(
        *(*data, "data.patch_size=16", "model.channels=8", "model.depth=2", "optim.lr=0.02"),
        *("trainer.max_steps=60", "augment=none", "logger=none"),
    )
    assert predict.main([f"run={run.path}", "input=export", "output=pred"]) == 0
    rows = evaluated(truth="export")
    assert (len(rows), set(rows["class"])) == (5, {"GTV"})
    assert rows.dice.min() > 0.9
    np.testing.assert_allclose(nib.load("pred/exam0/images.nii.gz").affine, AFFINE)

    shutil.rmtree("export")
    written = [
        str([warning.message for warning in recwarn]).encode(),
        str(capfd.readouterr()).encode(),
    ]
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        written.append(os.fsencode(path) + content)
    for secret in (*IDENTIFYING.values(), "Quillfeather", uid.PYDICOM_ROOT_UID):
        assert not any(secret.encode() in content for content in written)


@pytest.mark.parametrize("seed", range(8))
def test_every_3d_format_and_orientation_gives_one_prediction(trained_run, small_acdc, seed):
    original = nib.load(next(small_acdc.glob("testing/*/*_frame01.nii.gz")))
    rng, spacing = np.random.default_rng(seed), np.round(original.header.get_zooms(), 2)
    tilt = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix()
    affine = nib.affines.from_matvec(tilt * spacing * (-1, -1, 1), rng.uniform(-99, 99, 3))
    upright = nib.Nifti1Image(original.get_fdata().round().astype(np.int16), affine)
    nib.save(upright, "upright.nii")
    expected = nib.Nifti1Image(segexp.load_run(trained_run.path).predict("upright.nii"), affine)
    assert expected.get_fdata().any()
    nib.save(expected, "expected.nii")

    for name in ("a.nii.gz", "b.nrrd", "c.nhdr", "d.mha", "e.mhd", "f"):
        turned = upright.as_reoriented(
            np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
        )
        array = np.asarray(turned.dataobj)
        if name == "f":
            save_dicom("in/dicom/f", series(array, turned.affine))
        else:
            (save if "nii" in name else save_itk)(Path("in/files", name), array, turned.affine)
    assert predict.main([f"run={trained_run.path}", "input=in", "output=out"]) == 0
    reference = read_labels(Path("expected.nii"))
    for name in ("a.nii.gz", "b.nrrd", "c.nrrd", "d.mha", "e.mha", "f.nii.gz"):
        sitk.WriteImage(sitk.ReadImage(f"out/{name}"), "converted.nii")
        found = aligned_to(read_labels(Path("converted.nii")), reference)
        np.testing.assert_array_equal(found.array, reference.array)


@pytest.mark.parametrize("modality", ["CT", "MR_T1", "PET"])
def test_real_series_and_contours_equal_their_publishers_nifti(real_data, modality):
    folder = real_data / "dicom/sarcoma"
    dataset = opened(folder / "STS_002" / modality, split="overfit")
    image, labels = dataset.read(*dataset.cases("all"))
    reference, mask = (
        nib.load(folder / f"reference/{modality}_{kind}.nii.gz") for kind in ("image", "mask")
    )
    np.testing.assert_array_equal(image.array[0], reference.get_fdata())
    np.testing.assert_allclose(image.affine, reference.affine, atol=1e-3)
    ours, theirs = labels.array[0] > 0, mask.get_fdata() > 0
    assert 2 * np.sum(ours & theirs) / (ours.sum() + theirs.sum()) >= 0.98


def test_a_real_compressed_ct_equals_simpleitks_and_fits_its_labels(real_data):
    folder = real_data / "dicom/jpeg2000-ct"
    image = read_image([folder])
    theirs = sitk.ReadImage([str(path) for path in sorted(folder.iterdir(), reverse=True)])
    np.testing.assert_array_equal(image.array[0], sitk.GetArrayFromImage(theirs).T)
    labels = read_labels(real_data / "dicom/jpeg2000-ct-labels.nii.gz", like=image)
    assert 40 < np.median(image.array[labels.array == 5]) < 140  # the liver, in Hounsfield units


def test_a_real_tilted_ct_is_refused_by_name(real_data):
    with pytest.raises(UserError, match=r"gantry tilt.* 18\.5 degrees, and uneven gaps"):
        read_image([real_data / "dicom/tilted-ct"])


def test_a_real_cine_gives_a_curve_without_its_four_chamber_view(real_data, trained_run, capsys):
    (volume,) = scans_in(real_data / "dicom/cine").values()
    assert volume.array.shape == (25, 256, 208, 6)
    assert volume.spacing_mm == pytest.approx((1.40625, 1.40625, 17.7), abs=1e-3)
    arguments = [f"run={trained_run.path}", f"input={real_data}/dicom/cine", "output=out"]
    assert predict.main(arguments) == 0
    assert "Se6: it is not parallel" in capsys.readouterr().err
    assert "lv_ef_percent" in json.loads(Path("out/cine_function.json").read_text())
    assert nib.load("out/cine.nii.gz").shape == (256, 208, 6, 25)
