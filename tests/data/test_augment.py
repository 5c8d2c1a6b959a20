import itertools

import numpy as np
import pytest
import torch
from data.generated_scans import opened, write_plain

from segexp.cli.compose import CONF
from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, Slices
from segexp.data.cache import cached_cases
from segexp.data.windows import ResidentWindows, StreamedWindows
from segexp.specs.augment import AugmentSpec
from segexp.specs.data import Intensity, Plan
from segexp.typed_files import read_yaml

CPU = torch.device("cpu")
GROUPS = {path.stem: AugmentSpec(**read_yaml(path) or {}) for path in CONF.glob("augment/*.yaml")}
BATCH = 64


def augmenter_for(spec, **facts):
    fields = {"classes": {1: "right", 2: "left", 3: "spine"}, "patch_size": (64, 64)} | facts
    intensity = [Intensity(method="zscore")]
    plan = Plan(dataset="a", intensity=intensity, slice_axis="axial", spacing_mm=1, **fields)
    return Augmenter(spec, plan, CPU)


def augmented_discs(augmenter, seed=0, step=0):
    """Two kidneys and a spine, as discs that are bright in the image."""
    rows, columns = (np.arange(side) - (side - 1) / 2 for side in augmenter.window_size)
    labels = np.zeros(augmenter.window_size)
    for label, (row, column) in enumerate([(-4, -11), (-4, 11), (11, 0)], start=1):
        labels[np.hypot(rows[:, None] - row, columns - column) < 6] = label
    window = torch.from_numpy(np.stack([3.0 * (labels > 0), labels])).half()
    neighbours = augmenter.window_depth
    windows = window.expand(BATCH, neighbours, -1, -1, -1)
    return augmenter(windows, augmenter.draw(seed, step, BATCH))


def centres(weights):
    """(..., rows, columns) to each centre of mass, as row + 1j * column."""
    rows, columns = (torch.arange(side) for side in weights.shape[-2:])
    return (weights * (rows[:, None] + 1j * columns)).sum((-2, -1)) / weights.sum((-2, -1))


def is_mirrored(targets):
    right, left, spine = centres(targets[:, 1:]).T
    return ((left - right).conj() * (spine - right)).imag > 0


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("facts", [{"cardiac": True}, {"patch_size": (57, 80), "context": 1}])
def test_image_and_labels_stay_aligned(group, facts):
    images, targets = augmented_discs(augmenter_for(GROUPS[group], **facts))
    torch.testing.assert_close(targets.sum(1), torch.ones_like(targets[:, 0]))
    labelled = targets[:, :1] < 0.5
    inside, outside = ((images * m).sum((2, 3)) / m.sum((2, 3)) for m in (labelled, ~labelled))
    bright = images > ((inside + outside) / 2)[..., None, None]
    dice = 2 * (bright & labelled).sum((2, 3)) / (bright.sum((2, 3)) + labelled.sum((2, 3)))
    assert dice.min() > 0.85
    assert (centres(bright.float()) - centres(labelled.float())).abs().mean() < 0.25


@pytest.mark.parametrize("group", ["none", "default", "strong"])
def test_an_abdomen_is_never_mirrored(group):
    _, targets = augmented_discs(augmenter_for(GROUPS[group]))
    assert not is_mirrored(targets).any()
    if group != "strong":  # which turns the patient all the way round
        right, left, _ = centres(targets[:, 1:]).T
        assert (left.imag > right.imag).all()


@pytest.mark.parametrize(("group", "cardiac"), [("hidy", False), ("strong", True)])
def test_about_half_are_mirrored_where_that_is_asked_for(group, cardiac):
    _, targets = augmented_discs(augmenter_for(GROUPS[group], cardiac=cardiac))
    assert 0.3 < is_mirrored(targets).float().mean() < 0.7


@pytest.mark.parametrize("patch_size", [(64, 64), (37, 53)])
def test_none_changes_nothing(patch_size):
    augmenter = augmenter_for(GROUPS["none"], patch_size=patch_size)
    windows = torch.randint(4, (2, 1, 2, *patch_size), generator=torch.Generator().manual_seed(0))
    images, targets = augmenter(windows.half(), augmenter.draw(0, 0, 2))
    torch.testing.assert_close(images[:, 0], windows[:, 0, 0].float(), atol=1e-4, rtol=0)
    assert torch.equal(targets.argmax(1), windows[:, 0, 1])


@pytest.mark.parametrize("group", GROUPS)
def test_no_patch_reaches_beyond_its_window(group):
    augmenter = augmenter_for(GROUPS[group], patch_size=(48, 80), cardiac=True)
    windows = torch.ones(BATCH, 1, 2, *augmenter.window_size)
    _, targets = augmenter(windows, augmenter.draw(0, 0, BATCH))
    assert targets[:, 1].min() > 0.5


def test_draws_depend_on_the_seed_and_the_step_alone():
    def images(seed, step):
        return augmented_discs(augmenter_for(GROUPS["strong"]), seed, step)[0]

    assert torch.equal(images(1, 5), images(1, 5))
    assert not torch.equal(images(1, 5), images(1, 6))
    assert not torch.equal(images(1, 5), images(2, 5))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    for name, shape in zip("abc", [(37, 53, 4), (20, 24, 2), (70, 41, 5)], strict=True):
        write_plain(root, name, shape=shape)
    return opened(root, split="overfit", patch_size=(16, 24), context=2)


@pytest.fixture(scope="module")
def slices(dataset):
    return Slices(cached_cases(dataset, dataset.cases("train")))


@pytest.mark.parametrize("size", [(16, 24), (31, 45), (120, 120)])
def test_resident_and_streamed_windows_equal_a_cut_from_the_padded_slice(dataset, slices, size):
    places = PatchSampler(slices, dataset.plan, 40, 0.5, seed=0).places(3)
    sources = [kind(slices, size, CPU) for kind in (StreamedWindows, ResidentWindows)]
    found = [source.cut(*source.sent(places[None])) for source in sources]
    assert torch.equal(*found)
    every_slice = list(itertools.chain.from_iterable(case.read() for case in slices.cases))
    for window, (row, column, *stack) in zip(found[0], places, strict=True):
        padded = np.pad([every_slice[i] for i in stack], [(0, 0), (0, 0), (99, 99), (99, 99)])
        top, left = 99 + row - size[0] // 2, 99 + column - size[1] // 2
        np.testing.assert_array_equal(window, padded[..., top:, left:][..., : size[0], : size[1]])


def test_an_epoch_visits_each_slice_once_with_neighbours_from_its_own_scan(dataset, slices):
    sampler = PatchSampler(slices, dataset.plan, 4, 0.5, seed=0)
    stacks = np.concatenate([sampler.places(step) for step in range(6)])[:, 2:]
    first, second = stacks[:11, 2], stacks[11:22, 2]
    assert sorted(first) == sorted(second) == list(range(11))
    assert first.tolist() != second.tolist()
    assert (slices.case_of[stacks] == slices.case_of[stacks[:, 2:3]]).all()


def test_the_foreground_share_draws_patches_to_the_structures(dataset, slices):
    def labelled_share(share):
        places = PatchSampler(slices, dataset.plan, 200, share, seed=0).places(0)
        labels = StreamedWindows(slices, dataset.plan.patch_size, CPU).read(places)[:, :, -1]
        return labels.flatten(1).any(1).float().mean()

    assert labelled_share(0) < 0.9 < 1 == labelled_share(1)
