import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from data.generated_scans import contents, describe, opened, refusal, save, scan
from formats.generated_files import all_labels, disc, evaluated, made, save_picture
from PIL import Image

import segexp
from segexp import check, predict
from segexp.data.scans import read_image, read_labels
from segexp.errors import UserError
from segexp.inference.listing import find_references, find_scans
from segexp.volumes.formats import read_note, write_volume

RED, GREEN, WHITE = (255, 0, 0), (0, 128, 0), (255, 255, 255)


def write_pictures(root, image="images/c{}.png", mask="masks/c{}.png", count=5):
    for seed in range(count):
        pixels, inside = disc(seed)
        save_picture(root / image.format(seed), pixels)
        save_picture(root / mask.format(seed), inside, "L")
    return root


def stripes(*colours):
    pixels = np.zeros((40, 48, 3), np.uint8)
    for place, colour in enumerate(colours):
        pixels[10 * place + 5 : 10 * place + 12] = colour
    return pixels


@pytest.mark.parametrize("suffix", [".png", ".tif", ".TIFF", ".bmp", ".gif"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_every_lossless_form_of_a_grey_picture_gives_its_pixels(suffix, mode):
    pixels = disc()[0]
    picture = Image.fromarray(pixels)
    (picture if suffix == ".gif" else picture.convert(mode)).save(f"a{suffix}")
    volume = read_image([Path(f"a{suffix}")], picture_channels=1)
    assert volume.is_picture
    np.testing.assert_array_equal(volume.sliced("coarsest").array[0, 0], pixels)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "u2"), ("a.tif", ">u2"), ("a.tif", "f4")])
def test_deep_pictures_keep_their_values(name, dtype):
    pixels = (disc()[0] * np.uint16(200)).astype(dtype)
    np.testing.assert_array_equal(read_image([save_picture(name, pixels)]).array[0, 0], pixels)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_deep_colour_is_read_only_where_8_bits_keep_it(name):
    pixels = stripes(RED, GREEN)
    sitk.WriteImage(sitk.GetImageFromArray(pixels * np.uint16(257), isVector=True), name)
    np.testing.assert_array_equal(read_image([Path(name)]).array[:, 0], pixels.transpose(2, 0, 1))
    sitk.WriteImage(sitk.GetImageFromArray(pixels * np.uint16(16), isVector=True), name)
    with pytest.raises(UserError, match="16-bit colour with low values"):
        read_image([Path(name)])


def test_a_photograph_is_read_as_a_viewer_shows_it():
    exif = Image.Exif()
    exif[274] = 6
    pixels = stripes(RED, GREEN)
    upright = read_image([save_picture("a.png", pixels, exif=exif)]).array[:, 0]
    np.testing.assert_array_equal(np.moveaxis(upright, 0, -1), np.rot90(pixels, -1))
    broken = save_picture("b.jpg", pixels, exif=b"Exif\0\0not a TIFF header")
    assert read_image([broken]).shape == (1, 40, 48)


def test_every_form_of_a_binary_mask_is_0_and_255():
    mask = disc()[1]
    forms = [Image.fromarray(mask).convert(mode) for mode in ("1", "L", "RGB", "RGBA", "LA")]
    inverted = Image.fromarray((~mask).astype(np.uint8))
    inverted.putpalette([255, 255, 255, 0, 0, 0])
    forms.append(inverted)
    for colour in ("black", "white"):  # drawn on a transparent layer
        forms.append(Image.new("RGBA", (48, 40), colour))
        forms[-1].putalpha(Image.fromarray(mask))
    for form in forms:
        form.save("mask.png")
        np.testing.assert_array_equal(read_labels(Path("mask.png")).array[0, 0], mask * 255)


def test_a_stack_of_pages_comes_back_as_one():
    stack = np.stack([disc(seed)[0] for seed in range(3)])
    first, *others = map(Image.fromarray, stack)
    first.save("a.tif", save_all=True, append_images=others)
    (found,) = find_scans(Path("a.tif"), 1, Path("out"), [])
    volume = read_image(found.files)
    assert (found.file_name, volume.is_picture) == ("a.tif", False)
    write_volume(Path("b.tif"), volume.array, volume, "a note")
    np.testing.assert_array_equal(read_image([Path("b.tif")]).array[0], stack)
    assert read_note(Path("b.tif")) == "a note"


@pytest.mark.parametrize("side", [9000, 60000])
def test_a_huge_picture_is_refused_from_its_header(side):
    content = bytearray(save_picture("a.png", disc()[0]).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.png has more pixels than the limit"):
        read_image([Path("a.png")])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp", ".gif"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_cut_picture_is_refused_by_name(suffix):
    whole = save_picture(f"a{suffix}", disc()[0]).read_bytes()
    for length in (0, 20, len(whole) // 2):
        Path(f"a{suffix}").write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"a{suffix} is truncated"):
            read_image([Path(f"a{suffix}")])


@pytest.mark.parametrize(
    ("image", "mask", "options"),
    [
        ("images/c{}.bmp", "labels/c{}_mask.gif", {}),
        ("imagesTr/c{}_0000.png", "labelsTr/c{}.png", {}),
        ("c{}.png", "c{}_mask.png", {}),
        ("benign/c{}.png", "benign/c{}_segmentation.png", {}),
        ("c{}/image.png", "c{}/mask.png", {}),
        ("train/images/c{}.png", "train/masks/c{}.png", {}),
        ("x [1]/c{}_a.tif", "y/c{}_b.gif", {"images": "x [1]/*_a.tif", "labels": "y/*_b.gif"}),
        ("c{0}/c{0}-a.png", "c{0}/drawn.png", {"images": "*/*-a.png", "labels": "*/drawn.png"}),
        ("c{}.png", "c{}_b.png", {"images": "*.png", "labels": "*_b.png"}),
        ("x/c{}.png", "y/c{}.png", {"images": "x", "labels": "y"}),
    ],
)
def test_every_layout_gives_the_same_dataset(tmp_path, image, mask, options):
    usual = opened(write_pictures(tmp_path / "usual/discs"))
    other = opened(write_pictures(tmp_path / "other/discs", image, mask), **options)
    assert contents(other) == contents(usual)
    assert (usual.plan.classes, usual.plan.context) == ({255: "class_255"}, 0)


@pytest.mark.parametrize("place", ["{side}/{role}", "{role}/{side}"])
def test_a_test_folder_is_held_out(tmp_path, place):
    for side, count in (("train", 5), ("test", 1)):
        for seed in range(count):
            for role, pixels in zip(("images", "masks"), disc(seed + count), strict=True):
                save_picture(tmp_path / place.format(side=side, role=role) / f"c{seed}.png", pixels)
    assert opened(tmp_path).split.patients["test"] == ["test/c0"]


def test_patterns_that_find_or_pair_nothing_are_explained(tmp_path):
    write_pictures(tmp_path, "x/{}_a.png", "y/{}_b.png")
    assert "give two patterns" in refusal(tmp_path)
    assert "data.labels=z/* matches no" in refusal(tmp_path, images="x/*", labels="z/*")
    assert "0_a.png has no label map of its name among y/*" in refusal(
        tmp_path, images="x/*", labels="y/*"
    )


def test_file_ending_picks_among_formats_and_previews_are_ignored(tmp_path):
    write_pictures(tmp_path, "imagesTr/c{}_0000.png", "labelsTr/c{}.png")
    save_picture(tmp_path / "imagesTr/montage.jpg", disc()[0])
    describe(tmp_path, labels={"background": 0, "disc": 1}, file_ending=".png")
    assert opened(tmp_path).plan.classes == {1: "disc"}
    save(tmp_path / "in/a/a.nii", scan()[0])
    for preview in ("in/all.png", "in/a/a.png"):
        save_picture(preview, disc()[0])
    assert [found.file_name for found in find_scans(Path("in"), 1, Path("out"), [])] == ["a.nii"]


def test_further_masks_are_united_unless_of_another_size(tmp_path, caplog):
    write_pictures(tmp_path, "c{}.png", "c{}_mask.png")
    save_picture("c0_mask_1.png", disc(7)[1])
    save_picture("c1_mask_1.png", disc(7, (50, 50))[1])
    labels = all_labels(opened(tmp_path))
    np.testing.assert_array_equal(labels["c0"].array[0, 0] > 0, disc(0)[1] | disc(7)[1])
    np.testing.assert_array_equal(labels["c1"].array[0, 0] > 0, disc(1)[1])
    assert "c1_mask_1.png: it has 50 x 50 pixels" in caplog.text
    save_picture("pred/c0.png", disc(0)[1] | disc(7)[1])
    assert evaluated("subset=true", truth=".").dice.tolist() == [1]


def test_a_colour_has_one_id_in_all_masks(tmp_path):
    root = write_pictures(tmp_path / "data")
    masks = [stripes(RED, GREEN), stripes(GREEN), stripes(WHITE), stripes(), stripes(WHITE, RED)]
    for seed, mask in enumerate(masks):
        picture = Image.fromarray(mask)
        (picture.quantize() if seed % 2 else picture).save(root / f"masks/c{seed}.png")

    def ids():
        labels = all_labels(opened(root)).values()
        return [one.array[0, 0, [5, 15], 0].tolist() for one in labels]

    assert opened(root).plan.class_names == ["rgb_008000", "rgb_ff0000", "rgb_ffffff"]
    assert ids() == [[2, 1], [1, 0], [3, 0], [0, 0], [3, 2]]
    describe(root, labels={"artery": 1, "vein": 2, "disc": 3})
    assert "no declared class" in refusal(root)
    describe(root, labels={"artery": "#FF0000", "vein": "#008000", "disc": "#ffffff"})
    assert ids() == [[1, 2], [2, 0], [3, 0], [0, 0], [3, 1]]
    for name, labels in all_labels(opened(root)).items():
        save_picture(f"pred/{name}.png", labels.array[0, 0])
    rows = evaluated(truth=root / "masks").dropna(subset="dice")
    assert (len(rows), set(rows.dice)) == (6, {1})


def test_a_palettes_indices_are_the_declared_ids(tmp_path):
    write_pictures(tmp_path)
    for seed in range(5):
        mask = Image.fromarray(disc(seed)[1] * np.uint8(1 + seed % 2))
        mask.putpalette([0, 0, 0, *RED, *GREEN])
        mask.save(f"masks/c{seed}.png")
    assert opened(tmp_path).plan.classes == {1: "rgb_ff0000", 2: "rgb_008000"}
    describe(tmp_path, labels={"background": 0, "cat": 1, "dog": 2})
    assert [one.array.max() for one in all_labels(opened(tmp_path)).values()] == [1, 2, 1, 2, 1]


def test_grey_and_rgb_pictures_of_mixed_sizes_train_predict_and_score_in_pixels(tmp_path):
    for seed in range(6):
        pixels, mask = disc(seed, (40 + 3 * seed, 48))
        save_picture(f"data/images/c_000{seed}.jpg", pixels, "RGB" if seed % 2 else "L")
        save_picture(f"data/masks/c_000{seed}.png", mask)
    run = segexp.fit(
        *("data=folder", "data.root=data", "data.patch_size=32", "model.channels=8"),
        *("model.depth=2", "optim.lr=0.02", "trainer.max_steps=60", "logger=none"),
    )
    arguments = [f"run={run.path}", "input=data/images", "output=pred"]
    assert predict.main([*arguments, "probabilities=true", "overlays=true"]) == 0
    labels = np.asarray(Image.open("pred/c_0001.png"))
    assert (labels.shape, set(labels.flat)) == ((43, 48), {0, 255})
    chances = np.asarray(Image.open("pred/probabilities/class_255/c_0001.png")) / 65535
    assert np.mean((chances > 0.5) != (labels > 0)) < 0.002
    rows = evaluated(truth="data/masks")
    assert len(rows) == 6
    assert rows.dice.min() > 0.9
    assert rows.hd95_px.max() < 3
    assert "hd95_mm" not in rows.dropna(axis=1, how="all")


def test_evaluate_pairs_other_names_by_patterns():
    write_pictures(Path(), "images/{}_training.png", "manual/{}_manual1.gif", count=2)
    for seed in range(2):
        save_picture(f"pred/{seed}_training.png", np.roll(disc(seed)[1], 2, 0).astype(np.uint8))
    rows = evaluated(pred="pred/*_training.png", truth="manual/*_manual1.gif")
    assert rows[["case", "hd_px"]].to_numpy().tolist() == [["0", 2], ["1", 2]]


def test_references_are_found_where_datasets_keep_them(tmp_path):
    write_pictures(tmp_path / "a", count=1)
    write_pictures(tmp_path / "b", "c{}.png", "c{}_mask.png", count=1)
    made("c/x").touch()
    places = {"a/images": "a/masks/c0.png", "b": "b/c0_mask.png", "b/c0.png": "b/c0_mask.png"}
    for source, expected in places.items():
        scans = find_scans(Path(source), 1, Path("out"), [])
        assert find_references(scans, Path(source))["c0"].samefile(expected)
        assert find_references(scans, Path(source), Path("c")) == {}


def test_a_pattern_leaves_references_alone_and_finds_them():
    write_pictures(Path(), "p{0}/c{0}.png", "p{0}/c{0}_mask.png", count=2)
    scans = find_scans(source := Path("p*/*.png"), 1, Path("out"), [])
    expected = {"0_c0": Path("p0/c0_mask.png"), "1_c1": Path("p1/c1_mask.png")}
    assert [found.name for found in scans] == list(expected)
    assert find_references(scans, source) == expected


def test_real_radiographs_have_one_class(real_data):
    dataset = opened(real_data / "pictures/chest-xray")
    assert (len(dataset.cases("all")), list(dataset.plan.classes)) == (40, [255])


def test_real_vessels_one_pixel_wide_survive_the_plan(real_data):
    patterns = {"images": "images/*_training.tif", "labels": "1st_manual/*_manual1.gif"}
    plan = opened(real_data / "pictures/retina", **patterns).plan
    assert (plan.resize, plan.in_channels) == (None, 3)


def test_real_ultrasounds_odd_mask_is_named_and_the_rest_is_read(real_data, capsys):
    assert check.main(["data=folder", f"data.root={real_data}/pictures/ultrasound", "tiles=0"]) == 0
    out, errors = capsys.readouterr()
    assert "Cases: 6" in out
    assert "benign (4)_mask_1.png" in errors
