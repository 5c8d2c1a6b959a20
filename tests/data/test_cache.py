import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.generated_scans import opened, refusal, save, scan, write_plain
from scipy.ndimage import gaussian_filter

from segexp.data.cache import cached_cases
from segexp.data.grid import Grid
from segexp.data.readers.base import Reader
from segexp.errors import UserError
from segexp.evaluation.scoring import read_scan

# Forked after the imports, builders start within milliseconds of each other. The first two are
# killed half-way through writing a survey and a case's slices.
BUILDERS = """
import multiprocessing, os, signal, sys
from pathlib import Path
from segexp.data.cache import cached_cases
from segexp.data.dataset import DataSpec, open_dataset

def build(fatal=None):
    write_bytes = Path.write_bytes

    def die_writing(path, content):
        if path.suffix != fatal:
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = die_writing
    dataset = open_dataset(DataSpec(name="folder", root=sys.argv[1]))
    for case in cached_cases(dataset, dataset.cases("all")):
        assert case.read().shape == case.shape

for wave in ([".json"], [".npy"], [None, None, ".npy", None]):
    builders = [multiprocessing.get_context("fork").Process(target=build, args=[f]) for f in wave]
    for builder in builders:
        builder.start()
    for fatal, builder in zip(wave, builders):
        builder.join()
        if len(wave) == 1 or not fatal:
            print(builder.exitcode)
"""


@pytest.fixture
def plain(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGEXP_CACHE", str(tmp_path / "cache"))
    return write_plain(tmp_path / "data")


def slices_of(root, **options):
    dataset = opened(root, **options)
    return np.stack([case.read() for case in cached_cases(dataset, dataset.cases("all"))])


def forbid_reading(monkeypatch):
    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("A scan was read again."))


def test_slices_are_the_normalised_image_and_the_class_indices(tmp_path):
    image, labels = (array.T for array in scan(0, ids=(300, 7)))
    first = slices_of(write_plain(tmp_path, ids=(300, 7), axes="IRA"))[0]
    np.testing.assert_allclose(first[:, 0], (image - image.mean()) / image.std(), atol=3e-3)
    np.testing.assert_array_equal(first[:, 1], (labels == 7) + 2 * (labels == 300))


def test_anchors_lie_on_structures_and_favour_no_class(plain):
    dataset = opened(plain)
    case = cached_cases(dataset, dataset.cases("all"))[0]
    anchors = case.marks[..., :2]
    rows, columns = anchors[1].T
    assert np.bincount(case.read()[1, 1, rows, columns].astype(int)).tolist() == [0, 16, 16]
    np.testing.assert_array_equal(anchors[0], anchors[1])  # slice 0 is empty


def test_a_warm_start_and_other_folds_read_no_scan(plain, monkeypatch):
    cold = slices_of(plain)
    forbid_reading(monkeypatch)
    np.testing.assert_array_equal(slices_of(plain, fold=3, patch_size=16, context=2), cold)


def test_other_settings_get_their_own_slices(plain):
    variants = [
        {},
        {"normalization": "minmax"},
        {"classes": ["2", "1"]},
        {"spacing_mm": 2},
        {"crop": 16},
    ]
    assert len({slices_of(plain, **options).tobytes() for options in variants}) == len(variants)


def test_a_file_replaced_under_its_old_date_is_noticed(plain):
    (plain / "labels" / "a.nii.gz").unlink()
    path = save(plain / "labels" / "a.nii", scan(0)[1])
    before, stat = slices_of(plain), path.stat()
    save(path, scan(0, ids=(2, 1))[1])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = slices_of(plain)
    np.testing.assert_array_equal(after[0, :, 1] == 1, before[0, :, 1] == 2)


def test_a_file_that_changes_after_its_survey_is_not_cached_as_the_old_one(plain):
    dataset = opened(plain)
    save(plain / "images" / "a.nii.gz", scan(99)[0])
    with pytest.raises(UserError, match="changed during the run"):
        cached_cases(dataset, dataset.cases("all"))


def test_damaged_entries_are_rebuilt(plain, tmp_path):
    whole = slices_of(plain)
    for index, path in enumerate(p for p in (tmp_path / "cache").rglob("*") if p.is_file()):
        os.truncate(path, index % 2 * path.stat().st_size // 2)
    np.testing.assert_array_equal(slices_of(plain), whole)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1000)])
def test_a_cache_that_is_lost_during_a_run_is_named(plain, damage):
    dataset = opened(plain)
    case = cached_cases(dataset, dataset.cases("all"))[0]
    damage(case.path)
    with pytest.raises(UserError, match=r"cache was deleted or damaged .* Repeat the command"):
        case.read(slice(2, 4))


def test_a_full_cache_disk_is_one_message(plain, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    dataset = opened(plain)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(UserError, match=r"the cache in .*No space left.*SEGEXP_CACHE"):
        cached_cases(dataset, dataset.cases("all"))
    message = refusal(write_plain(plain))
    assert "No space left" in message
    assert "\n" not in message


def test_any_window_of_a_cached_case_can_be_read(plain):
    dataset = opened(plain)
    case = cached_cases(dataset, dataset.cases("all"))[0]
    where = np.s_[1:3, :, 5:17, 2:9]
    np.testing.assert_array_equal(case.read(*where), case.read()[where])


def test_labels_that_change_after_the_survey_are_never_scored_under_its_hash(plain):
    dataset = opened(plain)
    case, labels = dataset.cases("all")[0], scan(0)[1]
    save(case.label, np.roll(labels, 3, axis=1))
    with pytest.raises(UserError, match=r"a\.nii\.gz or its image changed during the run"):
        read_scan(dataset, case, dataset.plan)
    save(case.label, labels, axes="RAS")  # the same labels, stored anew
    np.testing.assert_array_equal(read_scan(dataset, case, dataset.plan).truth, labels.T)


def test_builders_that_race_or_are_killed_leave_the_cache_correct(plain, tmp_path, monkeypatch):
    expected = slices_of(plain)
    monkeypatch.setenv("SEGEXP_CACHE", str(tmp_path / "contested"))
    done = subprocess.run([sys.executable, "-c", BUILDERS, plain], capture_output=True, text=True)
    assert list(map(int, done.stdout.split())) == [-signal.SIGKILL] * 2 + [0] * 3, done.stderr
    forbid_reading(monkeypatch)
    np.testing.assert_array_equal(slices_of(plain), expected)


def test_the_cache_is_private_and_an_unusable_one_is_one_short_message(
    plain, tmp_path, monkeypatch
):
    opened(plain)
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "surveys").touch()
    for folder in ("blocked", "blocked/surveys/below"):
        monkeypatch.setenv("SEGEXP_CACHE", str(tmp_path / folder))
        message = refusal(plain)
        assert "SEGEXP_CACHE" in message
        assert "\n" not in message


@pytest.mark.parametrize("seed", range(20))
def test_resampled_labels_equal_the_argmax_of_plain_interpolation(seed):
    rng = np.random.default_rng(seed)
    native, resampled, final = (tuple(rng.integers(9, 60, 2).tolist()) for _ in range(3))
    scores = gaussian_filter(rng.normal(size=(3, 4, *resampled)), (0, 0, 2, 2)) * 20
    scores[:, 0] += rng.uniform(0, 9)
    probabilities = torch.from_numpy(scores).float().softmax(1)
    plain = F.interpolate(probabilities, native, mode="bilinear").argmax(1)
    found = Grid(native, resampled, resampled).native_labels(probabilities)
    assert (found != plain).sum() <= 1  # a tie within rounding

    # Cropping or padding, and undoing it, moves no pixel.
    grid = Grid(native, native, final)
    cut = grid.labels(found.numpy())
    back = grid.native_labels(F.one_hot(cut.long(), 4).permute(0, 3, 1, 2).float())
    assert ((back == found) | (back == 0)).all()
    assert back.count_nonzero() == cut.count_nonzero()
