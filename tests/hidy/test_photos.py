import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional as vision

from segexp import UserError
from segexp.data.modules.photos import PhotoDataModule
from segexp.data.photos.folders import CROP_DRAWS, centre_crop, find_photos, random_crop
from segexp.specs.pretrain import PhotoSpec

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def root(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "photos")


@pytest.mark.parametrize(
    ("mode", "stored_as", "colour"),
    [
        ("CMYK", "JPEG", (200, 30, 90)),
        ("L", "JPEG", (120, 120, 120)),
        ("RGBA", "PNG", (200, 30, 90)),
        ("P", "PNG", (204, 51, 102)),
    ],
)
def test_whatever_is_named_jpeg_is_read_as_rgb(mode, stored_as, colour, tmp_path):
    Image.new("RGB", (90, 50), colour).convert(mode).save(tmp_path / "x.JPEG", stored_as)
    assert np.abs(centre_crop(tmp_path / "x.JPEG", 16) - np.array(colour)).max() <= 3


def test_sixteen_bits_are_scaled_and_exif_rotation_is_undone(tmp_path):
    Image.fromarray(np.full((20, 20), 100 * 256, np.uint16)).save(tmp_path / "deep.png")
    assert (centre_crop(tmp_path / "deep.png", 8) == 100).all()
    upright = np.zeros((64, 64), np.uint8)
    upright[:32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.jpg", exif=exif)
    crop = centre_crop(tmp_path / "turned.jpg", 16)
    assert crop[:6].min() > 240 and crop[-6:].max() < 15


def test_real_oddities_crop_as_in_torchvision(real_data):
    files = sorted((real_data / "imagenet-oddities").glob("*.JPEG"))
    assert len(files) == 29
    for file in files:
        with Image.open(file) as image:
            turned = image.getexif().get(0x0112, 1) > 1
            theirs = vision.center_crop(vision.resize(image.convert("RGB"), 128), 112)
        # Not equal: torchvision rounds the crop to whole pixels.
        assert turned or np.corrcoef(centre_crop(file, 112).ravel(), np.ravel(theirs))[0, 1] > 0.9


def test_random_crops_fit_an_image_of_any_shape(tmp_path):
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 300), (300, 2), *rng.integers(1, 400, (12, 2)).tolist()]:
        Image.new("L", shape, 255).save(tmp_path / "x.jpg")
        for draws in [np.zeros(CROP_DRAWS), np.full(CROP_DRAWS, 1 - 1e-16), rng.random(CROP_DRAWS)]:
            crop = random_crop(tmp_path / "x.jpg", 16, 0.08, draws)
            assert crop.shape == (16, 16, 3) and crop.min() > 250


def streamed_and_resident(root, size, monkeypatch):
    """A training batch and a validation batch, by each of the two ways."""
    found = []
    for has_room in (False, True):
        monkeypatch.setattr(PhotoDataModule, "_has_room", lambda *_, answer=has_room: answer)
        data = PhotoDataModule(find_photos(root), PhotoSpec(batch_size=24, workers=0), size)
        batches = next(data.batches_from(3)), next(iter(data.val_dataloader()))
        found.append([part.numpy().astype(int) for batch in batches for part in batch])
    return zip(*found, strict=True)


@pytest.mark.parametrize("size", [32, 64])
def test_resident_images_give_the_crops_that_pillow_cuts(shapes, size, monkeypatch):
    (streamed, resident), *others = streamed_and_resident(shapes, size, monkeypatch)
    assert np.abs(streamed - resident).max() <= 1
    assert all(np.array_equal(*pair) for pair in others)


def test_resident_images_keep_their_shapes(real_data, tmp_path, monkeypatch):
    for folder in ("train/a", "train/b", "val/a"):
        shutil.copytree(real_data / "imagenet-oddities", tmp_path / folder)
    crops = next(streamed_and_resident(tmp_path, 32, monkeypatch))
    likeness = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(*crops, strict=True)]
    assert min(likeness) > 0.9 and np.median(likeness) > 0.99


def test_litter_and_moving_change_nothing_but_an_edit_does(shapes, root):
    for litter in ("train/bar/._000.png", "train/bar/boxes.txt", "train/.cache/x.png", "val/x.txt"):
        (root / litter).parent.mkdir(exist_ok=True)
        (root / litter).write_text("litter")
    clean = find_photos(shapes)
    assert find_photos(root).train.digest == clean.train.digest
    shutil.rmtree(root / "val" / "bar")
    assert {clean.classes[label] for label in find_photos(root).val.labels} == {*clean.classes[1:]}
    Image.new("RGB", (9, 9)).save(root / "train/bar/000.png")
    assert find_photos(root).train.digest != clean.train.digest


def test_the_advice_for_a_flat_validation_folder_works(root):
    val, before = root / "val", find_photos(root).val.labels
    rows = ["ImageId,PredictionString"]
    for number, file in enumerate(sorted(val.glob("*/*"))):
        rows.append(f"val_{number:03d},{file.parent.name} 1 2 30 40 ")
        file.rename(val / f"val_{number:03d}.JPEG")
    for folder in [entry for entry in val.iterdir() if entry.is_dir()]:
        folder.rmdir()
    (val / "LOC_val_solution.csv").write_text("\n".join(rows) + "\n")
    with pytest.raises(UserError, match="has no class folders") as error:
        find_photos(root)
    subprocess.run(["sh", "-c", str(error.value).splitlines()[-1]], cwd=val, check=True)
    assert np.array_equal(find_photos(root).val.labels, before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "val"), "needs train/CLASS/ and val/CLASS/"),
        (lambda root: shutil.rmtree(root / "train/bar"), "lacks: bar"),
        (lambda root: (root / "train/void").mkdir(), "void holds no images"),
        (lambda root: (root / "train/bar/x.jpg").touch(), "x.jpg is empty"),
    ],
)
def test_a_faulty_layout_is_refused(damage, message, root):
    damage(root)
    with pytest.raises(UserError, match=message):
        find_photos(root)


def test_broken_exif_over_sound_pixels_costs_nothing(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 3, 0x010F: "A maker", 0x011A: 72.0, 0x0132: "2009:01:01 00:00:00"})
    exif.get_ifd(0x8769).update({0x829A: 0.5, 0xA002: 64})
    sound, rng = exif.tobytes(), np.random.default_rng(0)
    for _ in range(300):
        broken = np.frombuffer(sound, np.uint8).copy()
        broken[rng.integers(6, len(broken), 3)] = rng.integers(0, 13, 3)
        # Without a resolution in the header, Pillow 13.1 reads EXIF on opening, and may fail.
        grey = Image.new("L", (16, 16), 100)
        grey.save(tmp_path / "x.JPEG", "JPEG", exif=broken.tobytes(), dpi=(72, 72))
        assert (centre_crop(tmp_path / "x.JPEG", 8) == 100).all()
    whole = (tmp_path / "x.JPEG").read_bytes()
    (tmp_path / "x.JPEG").write_bytes(whole[:-6])
    with pytest.raises(UserError, match="Cannot read the image"):
        centre_crop(tmp_path / "x.JPEG", 8)
