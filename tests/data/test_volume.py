import gzip
import io
import itertools
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
from data.generated_scans import AFFINE, save, scan

from segexp.data.scans import read_image, read_labels
from segexp.errors import UserError
from segexp.volumes.formats import read_volume, write_volume
from segexp.volumes.volume import aligned_to, plane_of

ORIENTATIONS = [
    "".join(axes)
    for pairs in itertools.permutations(("LR", "PA", "SI"))
    for axes in itertools.product(*pairs)
]


def test_all_48_orientations_give_the_same_slices_and_are_written_back_as_stored(tmp_path):
    image, _ = scan()
    for axes in ORIENTATIONS:
        path = save(tmp_path / "in.nii.gz", image, axes=axes)
        volume = read_volume(path).sliced("coarsest")
        np.testing.assert_array_equal(volume.array[0], image.T)
        assert volume.spacing_mm == (6, 1.5, 1.5)
        write_volume(tmp_path / "out.nii.gz", volume.array, volume)
        before, after = nib.load(path), nib.load(tmp_path / "out.nii.gz")
        np.testing.assert_array_equal(after.dataobj, before.dataobj)
        np.testing.assert_array_equal(after.affine, before.affine)


def test_a_unit_sform_takes_its_spacing_from_pixdim_and_the_output_keeps_both(tmp_path):
    nifti = nib.Nifti1Image(scan()[0], np.diag([-1.0, -1, 1, 1]))
    nifti.header.set_zooms((1.3, 1.3, 10))
    nib.save(nifti, tmp_path / "in.nii")
    volume = read_volume(tmp_path / "in.nii").sliced("axial")
    assert volume.spacing_mm == pytest.approx((10, 1.3, 1.3))
    write_volume(tmp_path / "out.nii", volume.array, volume)
    header = nib.load(tmp_path / "out.nii").header
    assert header.get_zooms() == pytest.approx((1.3, 1.3, 10))
    np.testing.assert_array_equal(header.get_sform(), np.diag([-1, -1, 1, 1]))


@pytest.mark.parametrize(("unit", "per_mm"), [("meter", 1e-3), ("micron", 1e3), ("unknown", 1)])
def test_spacing_is_converted_to_millimetres(tmp_path, unit, per_mm):
    nifti = nib.Nifti2Image(scan()[0], np.diag([2 * per_mm, 2 * per_mm, 5 * per_mm, 1]))
    nifti.header.set_xyzt_units(unit)
    nib.save(nifti, tmp_path / "a.nii")
    assert read_volume(tmp_path / "a.nii").spacing_mm == pytest.approx((2, 2, 5))


@pytest.mark.parametrize(
    ("shape", "spacing_mm", "plane"),
    [
        ((9, 9, 9), (1, 1, 1), "axial"),
        ((9, 9, 9), (1, 1.1, 1), "axial"),
        ((9, 9, 9), (1, 4, 1), "coronal"),
        ((9, 9, 9), (1, 1, 4), "sagittal"),
        ((9, 9, 1), (4, 1, 1), "sagittal"),
        ((9, 9, 9), None, "axial"),
    ],
)
def test_slices_run_across_the_coarsest_axis(shape, spacing_mm, plane):
    assert plane_of(shape, spacing_mm) == plane


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        ((5, 6), (1, 5, 6, 1)),
        ((5, 6, 7, 1), (1, 5, 6, 7)),
        ((5, 6, 7, 2), (2, 5, 6, 7)),
        ((5, 6, 7, 1, 2), (2, 5, 6, 7)),
    ],
)
def test_two_to_five_axes_round_trip(tmp_path, stored, read):
    array = np.random.default_rng(0).random(stored, np.float32)
    volume = read_volume(save(tmp_path / "in.nii", array))
    assert volume.array.shape == read
    write_volume(tmp_path / "out.nii", volume.array, volume)
    np.testing.assert_array_equal(nib.load(tmp_path / "out.nii").dataobj, array)


@pytest.mark.parametrize("axes", ["LPS", "RAS", "SAR", "PIL"])
def test_labels_are_aligned_by_their_headers_despite_rounding(tmp_path, axes):
    image, labels = scan()
    reference = read_image([save(tmp_path / "image.nii", image)])
    nudged = AFFINE + np.vstack([np.full((3, 4), 1e-7), np.zeros(4)])
    stored = read_labels(save(tmp_path / "labels.nii", labels, nudged, axes))
    np.testing.assert_array_equal(aligned_to(stored, reference).array[0], labels)


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ((16, 16, 3), np.eye(4), r"shape: \(16, 16, 3\) against \(8, 8, 3\)"),
        ((8, 8, 3), np.diag([2, 2, 1, 1]), "spacing"),
        ((8, 8, 3), nib.affines.from_matvec(np.eye(3), (0, 0, 12)), "position, by 2.0 voxels"),
        ((8, 8, 3), nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2)), "the direction"),
    ],
)
def test_labels_on_another_grid_are_refused_naming_both_files(tmp_path, shape, change, message):
    image = read_image([save(tmp_path / "image.nii", np.ones((8, 8, 3), np.int16))])
    labels = read_labels(save(tmp_path / "labels.nii", np.ones(shape, np.uint8), change @ AFFINE))
    with pytest.raises(UserError, match=f"labels.nii and .*image.nii differ in {message}"):
        aligned_to(labels, image)


@pytest.mark.parametrize(
    ("value", "dtype"), [(2.0, "f4"), (1.9999999, "f8"), (300, "i4"), (65535, "f4"), (2, ">i2")]
)
def test_whole_labels_are_accepted_in_any_type(tmp_path, value, dtype):
    labels = read_labels(save(tmp_path / "a.nii", np.array([[0, value]] * 2, dtype))).array
    assert labels.dtype.kind == "u"
    assert set(labels.flat) == {0, round(value)}


@pytest.mark.parametrize("value", [1.5, -1, 65536, np.nan, np.inf, np.int16(-1), np.int32(65537)])
@pytest.mark.filterwarnings("error")
def test_other_labels_are_refused_naming_file_and_value(tmp_path, value):
    path = save(tmp_path / "odd.nii", np.array([[0, value]] * 2, np.asarray(value).dtype))
    with pytest.raises(UserError, match=f"odd.nii holds the label value {value:g}"):
        read_labels(path)


@pytest.mark.parametrize("hole", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
@pytest.mark.filterwarnings("error")
def test_voxels_without_a_value_take_the_lowest_one(tmp_path, hole):
    path = save(tmp_path / "a.nii", np.array([[hole, 3], [7, 5]], np.float32))
    assert read_image([path]).array.ravel().tolist() == [3, 3, 7, 5]
    with pytest.raises(UserError, match="only NaN or infinite"):
        read_image([save(tmp_path / "b.nii", np.full((2, 2), hole, np.float32))])


def write_any(path, array):
    if path.suffix == ".npz":
        np.savez_compressed(path, image=array)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("image", data=array, compression="gzip")
    else:
        save(path, array)
    return path.read_bytes()


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".npz", ".h5"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, suffix):
    whole = write_any(tmp_path / f"whole{suffix}", scan()[0])
    for length in (0, 1, 100, 348, 400, len(whole) // 2, len(whole) - 5, len(whole) - 1):
        (path := tmp_path / f"cut{suffix}").write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"cut{suffix} is truncated"):
            read_volume(path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".npz"])
@pytest.mark.filterwarnings("error")
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, suffix, capfd):
    image = scan(shape=(8, 8, 3))[0]
    whole, rng, refused = write_any(tmp_path / f"a{suffix}", image), np.random.default_rng(0), 0
    for _ in range(250):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(352, size=4)] = rng.choice([0, 127, 128, 255], 4)
        (path := tmp_path / f"b{suffix}").write_bytes(damaged.tobytes())
        try:
            volume = read_image([path])
            assert np.isfinite(volume.sliced("coarsest").array).all()
            assert suffix == ".nii" or np.array_equal(volume.array[0], image)  # checksummed
        except UserError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 10
    assert capfd.readouterr() == ("", "")


def locked(path, shape):
    """A small file whose header claims this shape."""
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("image", shape, "f8", chunks=(1, 8, 8))
    elif path.suffix == ".npz":
        header = io.BytesIO()
        fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("image.npy", header.getvalue())
    else:
        header = nib.Nifti1Header()
        header.set_data_shape(shape)
        content = header.binaryblock + bytes(1000)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize(
    ("suffix", "side", "message"),
    [
        *((s, 30000, "the limit is 1,073,741,824") for s in (".nii", ".nii.gz", ".npz", ".h5")),
        *((s, 1000, "too small for its") for s in (".nii", ".nii.gz", ".npz")),
    ],
)
def test_an_absurd_header_is_refused_before_memory_is_spent(tmp_path, suffix, side, message):
    path = locked(tmp_path / f"a{suffix}", (side,) * 3)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read_volume(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_no_pickle_is_loaded(tmp_path):
    np.savez(tmp_path / "objects.npz", image=np.full((2, 2), LeavesAMark()))
    (tmp_path / "plain.npz").write_bytes(pickle.dumps(LeavesAMark()))
    for name in ("objects.npz", "plain.npz"):
        with pytest.raises(UserError, match=name):
            read_volume(tmp_path / name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_a_missing_array_is_named(tmp_path, suffix):
    write_any(tmp_path / f"a{suffix}", scan()[0])
    with pytest.raises(UserError, match="has no array named 'label'"):
        read_labels(tmp_path / f"a{suffix}")


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "example4d.nii.gz", "functional.nii", "resampled_anat_moved.nii"]
)
def test_real_oddities_match_nibabel_and_round_trip(real_data, tmp_path, name):
    nifti = nib.load(real_data / "nifti-oddities" / name)
    expected = nifti.get_fdata()
    expected[np.isnan(expected)] = np.nanmin(expected)
    volume = read_image([real_data / "nifti-oddities" / name]).sliced("coarsest")
    assert volume.array.dtype.isnative
    assert sorted(volume.spacing_mm) == pytest.approx(sorted(nifti.header.get_zooms()[:3]))
    write_volume(tmp_path / name, volume.array, volume)
    written = nib.load(tmp_path / name)
    np.testing.assert_allclose(written.get_fdata(), expected, rtol=1e-6)
    np.testing.assert_array_equal(written.affine, nifti.affine)
