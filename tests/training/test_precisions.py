"""What must hold in fp32 and in bf16. A CPU without bf16 emulates it, so both run everywhere."""

from pathlib import Path

import nibabel as nib
import pytest
import torch

import segexp
from segexp import analyze, evaluate
from segexp.cli.compose import configure
from segexp.hardware import Hardware
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.runs.tasks.segmentation import SegmentationTask
from segexp.runs.trial import first_batches


@pytest.fixture(scope="module", params=["fp32", "bf16"])
def choices(request, tiny):
    return (*tiny, "data.patch_size=32", "data.spacing_mm=4", f"trainer.precision={request.param}")


@pytest.fixture(scope="module")
def run(choices, tmp_path_factory):
    output = tmp_path_factory.mktemp("precision")
    return segexp.fit(*choices, "trainer.max_steps=80", f"output_dir={output}")


def test_it_learns_in_the_precision_that_was_asked(run, choices):
    summary = run.read_summary()
    assert summary.hardware.endswith(choices[-1][-4:])
    assert summary.scores["val"].mean_dice > 0.5


def test_a_seed_repeats_exactly(choices):
    runs = [segexp.fit(*choices, "trainer.max_steps=6", f"output_dir={name}") for name in "ab"]
    first, second = (torch.load(one.checkpoint, weights_only=True)["state_dict"] for one in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_every_verb_gives_the_runs_own_dice(run, small_acdc):
    cases = read_table(run.cases)
    assert evaluate.main([f"run={run.path}", "output=scores"]) == 0
    assert read_table(Path() / "scores/cases.csv")["dice"].equals(cases["dice"])
    for case, rows in cases.groupby("case"):
        folder = small_acdc / "training" / rows["patient"].iloc[0]
        pred = segexp.load_run(run.path).predict(folder / f"{case}.nii.gz")
        truth = nib.load(folder / f"{case}_gt.nii.gz").get_fdata()
        assert segexp.score(pred, truth)["dice"].tolist() == pytest.approx(rows["dice"].tolist())
    assert analyze.main([f"run={run.path}", "output=analysis", "batches=1"]) == 0
    page = next(Path().glob("analysis/*.html")).read_text()
    assert f"{run.read_summary().scores['val'].mean_dice:.3f}" in page


def test_bf16_gradients_follow_fp32_in_every_layer(tiny):
    job = prepare(configure(*tiny, "init.heads=scheme"))
    module, batch = SegmentationTask(job).build_module(), next(first_batches(job))
    kernels = [weight for weight in module.parameters() if weight.ndim == 4]

    def gradients(bf16):
        with Hardware(torch.device("cpu"), bf16).autocast():
            loss = module.batch_loss(batch)
        return torch.autograd.grad(loss, kernels)

    for exact, rounded in zip(gradients(False), gradients(True), strict=True):
        # Rounding flips some activations and poolings. A faulty kernel is off by orders.
        assert torch.dist(exact, rounded) < 0.75 * exact.norm()
