"""The plan, the patches and the way back, where the slices are an axis like the others."""

import math
from itertools import islice

import nibabel as nib
import numpy as np
import pytest
import torch
from data.awkward_scans import dice, train_on
from data.generated_scans import opened, refusal, save

import segexp
from segexp.cli.compose import configure
from segexp.data.labels import resliced_labels
from segexp.data.modules.segmentation import SegmentationDataModule
from segexp.hardware import Hardware
from segexp.inference.segmenter import Member, Segmenter
from segexp.models.build import training_flops_per_patch
from segexp.models.network import Network
from segexp.runs.job import Job, prepare
from segexp.specs.augment import AugmentSpec
from segexp.specs.data import DataSpec
from segexp.specs.train import ScoringSpec, TrainSpec

CPU = torch.device("cpu")
IN_3D = ("model=unet3d", "data.patch_size=[8,32,32]", "data.batch_size=2")


def write_balls(root, gaps_mm, pixel_mm=2.0, field_mm=(80, 80, 96), ramp=False):
    """A large ball and a small one. With `ramp`, the image is each voxel's height in mm."""
    for seed, gap_mm in enumerate(gaps_mm):
        rng, spacing_mm = np.random.default_rng(seed), np.array([pixel_mm, pixel_mm, gap_mm])
        axes = [
            np.arange(step / 2, end, step) for step, end in zip(spacing_mm, field_mm, strict=True)
        ]
        places = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        centres = np.array([[0.5, 0.5, 0.3], [0.3, 0.6, 0.75]]) + rng.uniform(-0.04, 0.04, (2, 3))
        large, small = (np.linalg.norm(places - c * field_mm, axis=-1) for c in centres)
        labels = np.uint8((large < 0.25 * field_mm[0]) + 2 * (small < 0.14 * field_mm[0]))
        image = places[..., 2] if ramp else rng.normal(100 + 100.0 * labels, 8)
        for folder, array in (("images", image.astype(np.float32)), ("labels", labels)):
            save(root / folder / f"c{seed}.nii", array, np.diag([*spacing_mm * (-1, -1, 1), 1]))
    return root


def stored(path):
    return np.asarray(nib.load(path).dataobj)


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    return write_balls(tmp_path_factory.mktemp("balls") / "data", [2, 3, 3, 3, 6])


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    return write_balls(tmp_path_factory.mktemp("ramps"), [1, 1.5, 2, 3, 6], ramp=True)


def batches(root, augment=(), count=1, start=0, **options):
    """Joined, from a dataset whose intensities are kept, in hundreds."""
    dataset = opened(
        root, **{"split": "overfit", "window_hu": (0, 100), "batch_size": 16} | options
    )
    stream = SegmentationDataModule(dataset, AugmentSpec(**dict(augment))).batches_from(start)
    taken = list(islice(stream, count))
    return {key: torch.cat([batch[key] for batch in taken]) for key in taken[0]}


@pytest.mark.parametrize(
    ("gaps_mm", "field_mm", "expected"),
    [
        ([2, 3, 3, 3, 6], (80, 80, 96), (3, 1.5, (32, 32, 32))),
        ([10] * 5, (240, 200, 90), (10, 5, (8, 96, 96))),
        ([0.5] * 5, (80, 80, 96), (2, 1, (32, 32, 32))),  # no finer than the pixels
    ],
)
def test_the_plan_follows_the_slices(tmp_path, gaps_mm, field_mm, expected):
    root = write_balls(tmp_path, gaps_mm, field_mm=field_mm)
    plan = opened(root, spatial_dims=3, context=1, spacing_mm=2).plan
    assert (plan.slice_spacing_mm, plan.anisotropy, plan.patch_size) == expected
    assert (plan.context, opened(root).plan.slice_spacing_mm) == (0, None)


@pytest.mark.parametrize(
    ("gap_mm", "expected"), [(1.5, (2, pytest.approx(140 / 50, rel=0.15))), (8, (1, None))]
)
def test_neighbours_spread_out_where_the_structures_are_many_gaps_wide(tmp_path, gap_mm, expected):
    root = write_balls(tmp_path, [gap_mm] * 3, pixel_mm=4, field_mm=(240, 240, 160))
    plan = opened(root, split="overfit", context="auto").plan
    assert (plan.context, plan.context_mm) == expected
    assert opened(root, split="overfit", context=3).plan.context_mm is None


def test_many_classes_get_more_steps_within_a_tenth_of_a_pflop(real_data):
    job = prepare(configure("data=synapse", f"data.root={real_data}/synapse-256"))
    plan = job.dataset.plan
    flops = training_flops_per_patch(job.build_network(), plan) * job.samples_per_step
    assert job.steps > 3000 and job.steps * flops <= 1e14
    assert (plan.context, plan.class_share) == (2, 0.5)


def test_without_a_spacing_the_structures_tell_how_thick_the_slices_are(tmp_path):
    for path in write_balls(tmp_path / "scans", [8] * 5).glob("*/*"):
        (tmp_path / "arrays" / path.parent.name).mkdir(parents=True, exist_ok=True)
        name = tmp_path / "arrays" / path.parent.name / path.stem
        np.savez(name, **{path.parent.name[:-1]: stored(path).T[:7]})
    plan = opened(tmp_path / "arrays", spatial_dims=3).plan
    assert (plan.slice_spacing_mm, plan.anisotropy, plan.patch[0]) == (None, 4, 8)


@pytest.mark.parametrize(
    ("anisotropy", "depth"), [(1, 32), (1.7, 32), (2.5, 32), (7, 8), (10, 24), (1, 8), (1, 4)]
)
def test_the_default_budget_is_about_a_tenth_of_a_pflop(balls, anisotropy, depth):
    grid = {"anisotropy": anisotropy, "patch_size": (depth, 96, 96)}
    dataset = opened(balls)
    job = Job(configure("model=unet3d"), dataset.planned_as(dataset.plan.model_copy(update=grid)))
    flops = training_flops_per_patch(job.build_network(), job.dataset.plan)
    assert 0.05 < job.steps * job.samples_per_step * flops / 1e15 <= 0.1


def test_a_structure_one_slice_thin_keeps_its_slices(tmp_path):
    for seed, gap_mm in enumerate([2, 2, 6, 6, 6]):
        labels = np.zeros((16, 16, 96 // gap_mm), np.uint8)
        labels[4:12, 4:12, 3] = 1
        for folder, array in (("images", labels + np.float32(seed)), ("labels", labels)):
            save(tmp_path / folder / f"c{seed}.nii", array, np.diag([-1, -1, gap_mm, 1]))
    assert opened(tmp_path, spatial_dims=3, split="overfit").plan.slice_spacing_mm is None


def test_each_derived_value_can_be_set(balls):
    dataset = opened(balls, spatial_dims=3, patch_size=(12, 16, 24), slice_spacing_mm=8)
    assert (dataset.plan.patch, dataset.plan.anisotropy) == ((12, 16, 24), 4)
    assert (dataset.slice_count("train"), dataset.patches_per_epoch) == (4 * 12, 4)
    assert opened(balls, spatial_dims=3, patch_size=16).plan.patch == (32, 16, 16)
    assert opened(balls, spatial_dims=3, slice_spacing_mm="native").plan.slice_spacing_mm is None


def test_what_cannot_apply_is_named(balls, tmp_path):
    for folder, key in (("images", "image"), ("labels", "label")):
        (tmp_path / folder).mkdir()
        for seed in range(5):
            array = np.eye(32, dtype=np.float32) + seed * (key == "image")
            np.savez(tmp_path / folder / f"c{seed}.npz", **{key: array})
    assert "one slice each" in refusal(tmp_path, spatial_dims=3)
    assert "slice_spacing_mm cannot apply" in refusal(tmp_path, slice_spacing_mm=2)
    assert "Set it to null" in refusal(balls, spatial_dims=3, context=3, context_mm=5)
    assert ".nii would have 9600 slices" in refusal(balls, slice_spacing_mm=0.01)
    with pytest.raises(segexp.UserError, match=r"needs model=unet3d, or data\.spatial_dims=3"):
        DataSpec.parse({"patch_size": [8, 32, 32]})


@pytest.mark.parametrize(
    ("name", "folder", "options", "expected"),
    [
        ("synapse", "synapse-256", {"split": "kfold"}, (3, (32, 96, 96), 2)),
        ("acdc", "acdc", {"train_patients": 10}, (10, (8, 96, 96), 4)),
        ("folder", "Task04_Hippocampus", {}, (1, (32, 48, 32), 6)),
    ],
)
def test_real_datasets_get_plans_of_their_own(real_data, name, folder, options, expected):
    dataset = opened(real_data / folder, name, spatial_dims=3, **options)
    assert (dataset.plan.slice_spacing_mm, dataset.plan.patch, dataset.batch_size) == expected


@pytest.mark.parametrize(("old", "new"), [(40, 20), (40, 10), (30, 50), (7, 7)])
def test_resliced_labels_do_not_shift(old, new):
    assert resliced_labels(np.arange(old), new).mean() == pytest.approx((old - 1) / 2, abs=0.02)


def test_slices_lie_equally_far_apart_in_thick_and_thin_scans(ramps):
    image = batches(ramps, spatial_dims=3, patch_size=(8, 16, 16), slice_spacing_mm=4)["image"]
    heights_mm = 100 * image[:, 0, 1:-1, 8, 8]
    assert heights_mm.diff().numpy() == pytest.approx(4, abs=0.15)


def test_neighbours_reach_alike_in_thick_and_thin_scans(ramps):
    heights_mm = 100 * batches(ramps, count=4, context=1, context_mm=6)["image"][:, :, 8, 8]
    inner = heights_mm[(heights_mm[:, 1] - 48).abs() < 38]
    assert inner.diff().numpy() == pytest.approx(6, abs=0.15)


def test_slices_zoom_and_reverse_within_their_range(ramps):
    varied = {"slice_zoom": 1.5, "reverse_slices": True}
    options = {"spatial_dims": 3, "patch_size": (8, 16, 16), "slice_spacing_mm": 2}
    gaps_mm = 100 * batches(ramps, varied, count=8, **options)["image"][:, 0, 3:5, 8, 8].diff()
    assert 0.3 < (gaps_mm < 0).float().mean() < 0.7
    assert 2 / 1.5 - 0.1 < gaps_mm.abs().min() < 1.5 < 2.7 < gaps_mm.abs().max() < 3.1


@pytest.mark.parametrize("depth", [7, 48])  # the scans have 32 slices
def test_images_and_labels_stay_aligned_in_3d(balls, depth):
    warps = {"rotation_degrees": 40, "zoom": 1.3, "elastic": 0.05, "soft_labels": True}
    warps |= {"slice_zoom": 1.3, "reverse_slices": True, "flips": "always"}
    batch = batches(balls, warps, spatial_dims=3, patch_size=(depth, 24, 32), window_hu=(100, 300))
    assert batch["target"].shape == (16, 3, depth, 24, 32)
    torch.testing.assert_close(batch["target"].sum(1), torch.ones(16, depth, 24, 32))
    assert dice((batch["image"] > 0.25).numpy(), batch["label"].numpy()) > 0.96


def test_soft_targets_are_the_warped_one_hot_labels(balls, tmp_path):
    """Where the image is the large ball's mask, it must equal that class's target."""
    for path in balls.glob("labels/*"):
        mask = np.uint8(stored(path) == 1)
        for folder in ("images", "labels"):
            save(tmp_path / folder / path.name, mask, np.diag([-2, -2, 2, 1]))
    warps = {"rotation_degrees": 180, "zoom": 1.4, "elastic": 0.1, "soft_labels": True}
    batch = batches(tmp_path, warps, spatial_dims=3, patch_size=(4, 24, 17), window_hu=(0, 1))
    assert (batch["target"] % 1 > 0).float().mean() > 0.01
    torch.testing.assert_close(batch["image"], batch["target"][:, 1:], atol=1e-4, rtol=0)


def test_patches_go_to_classes_as_asked(balls):
    def share(**options):
        labels = batches(balls, count=30, rare_share=0, **options)["label"].flatten(1)
        return (labels == 2).any(1).float().mean()

    small = {"spatial_dims": 3, "patch_size": (4, 8, 8)}
    assert share(**small, class_share=0) < 0.2 < 0.38 < share(**small)


def test_a_batch_depends_on_its_position_alone(balls):
    options = {"spatial_dims": 3, "patch_size": (4, 8, 8), "batch_size": 2, "window_hu": (0, 400)}
    warps = {"rotation_degrees": 30, "noise": 0.1}
    whole = batches(balls, warps, count=70, **options)["image"]
    assert torch.equal(batches(balls, warps, count=9, start=61, **options)["image"], whole[122:])
    assert len(whole.unique(dim=0)) == len(whole)


def test_a_validation_batch_is_one_volume(balls):
    data = segexp.FolderDataModule(balls, spatial_dims=3, patch_size=(12, 16, 16))
    batch = next(iter(data.val_dataloader()))
    assert batch["image"].shape == batch["label"].shape == (1, 1, 36, 64, 64)
    assert dice((batch["image"] > 2).numpy(), batch["label"].numpy()) > 0.9


def test_a_3d_run_segments_scans_of_any_thickness_alone_and_beside_a_2d_run(balls, tmp_path):
    runs = [train_on(balls, *IN_3D, "augment.flips=always"), train_on(balls, steps=30)]
    assert runs[0].read_summary().scores["val"].mean_dice > 0.8
    alone, flipping = segexp.load_run(runs[0].path), segexp.load_run(runs[0].path, flips=True)
    pair = segexp.load_run(*(run.path for run in runs))
    write_balls(tmp_path, [1.1, 7])
    for name in ("c0.nii", "c1.nii"):
        truth = stored(tmp_path / "labels" / name)
        for segmenter in (alone, flipping, pair):
            assert dice(segmenter.predict(tmp_path / "images" / name), truth) > 0.9


class Echo(Network):
    """Gives each voxel's value as the probability of the first class."""

    def needs_sliding_window(self):
        return True

    def forward(self, images):
        return torch.cat([1 - images, images, 0 * images], dim=1).log()


@pytest.mark.parametrize("gap_mm", [1.2, 3, 8])
@pytest.mark.parametrize("patch_size", [(16, 16), (6, 16, 48), (41, 24, 16)])  # of 32 slices
def test_probabilities_come_back_to_the_slices_that_they_belong_to(
    ramps, tmp_path, gap_mm, patch_size
):
    grid = {"spatial_dims": len(patch_size), "patch_size": patch_size, "slice_spacing_mm": 3}
    member = Member(Echo(), opened(ramps, window_hu=(0, 100), **grid).plan, TrainSpec())
    segmenter = Segmenter([member, member], Hardware(CPU, bf16=False), ScoringSpec(), False)
    (image,) = segmenter.read([write_balls(tmp_path, [gap_mm], ramp=True) / "images" / "c0.nii"])
    found = torch.full(image.shape, torch.nan)
    segmenter.predict_volume(image, lambda part, chunk: found[part].copy_(100 * chunk[:, 1]))
    inner = slice(math.ceil(6 / gap_mm), -math.ceil(6 / gap_mm))  # the ends are held, not sloped
    assert not found.isnan().any()
    np.testing.assert_allclose(found[inner], image.array[0, inner], atol=0.1)


@pytest.mark.parametrize("option", ["spacing_mm", "slice_spacing_mm", "context_mm"])
def test_any_member_that_goes_by_millimetres_refuses_a_bare_array(ramps, option):
    bare = {"spacing_mm": None, "headerless_axes": "SPL"}
    plan = opened(ramps, window_hu=(0, 100)).plan.model_copy(update=bare)
    members = [Member(Echo(), p, TrainSpec()) for p in (plan, plan.model_copy(update={option: 4}))]
    segmenter = Segmenter(members, Hardware(CPU, bf16=False), ScoringSpec(), False)
    np.savez("bare.npz", image=np.ones((4, 16, 16), np.float32))
    with pytest.raises(segexp.UserError, match="holds no spacing"):
        segmenter.predict("bare.npz")
