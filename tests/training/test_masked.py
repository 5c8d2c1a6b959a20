"""`pretrain task=masked`."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from segexp import UserError, pretrain, train
from segexp.cli.compose import configure
from segexp.records.folders import RunFolder, run_folders
from segexp.runs.job import prepare
from segexp.runs.transfer.weights import read_kept
from segexp.specs.geometry import Geometry
from segexp.specs.pretrain import MaskSpec
from segexp.training.masked import MaskedModule


@pytest.fixture(scope="module")
def common(tiny):
    return [one for one in tiny if not one.startswith("trainer.validation")]


def pretrained(output, *choices):
    assert pretrain.main(["task=masked", *choices, f"output_dir={output}"]) == 0
    (folder,) = Path(output).glob("pretrain/*/seed*")
    return RunFolder(folder)


@pytest.fixture(scope="module")
def masked(common, tmp_path_factory):
    output = tmp_path_factory.mktemp("masked")
    return pretrained(output, *common, "trainer.max_epochs=12", "keep_epochs=[0,2]")


def test_it_learns_to_restore_keeps_epochs_and_draws(masked):
    kept = [read_kept(file) for file in masked.kept_encoders()]
    assert [one.epoch for one in kept] == [0, 2, 12]
    assert kept[2].restoration_error < 0.75 * kept[0].restoration_error
    assert kept[2].train_flops == json.loads(masked.summary.read_text())["train_flops"] > 0
    assert (masked.figures / "restored.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("image", "size", "block"),
    [(Geometry(), (20, 28), (8, 8)), (Geometry(3, anisotropy=4), (5, 20, 28), (2, 8, 8))],
)
def test_hidden_blocks_never_reach_the_network(image, size, block):
    class Copy(torch.nn.Identity):
        def place(self, device):
            return self

    torch.manual_seed(0)
    images = torch.rand(64, 3, *size) + 1
    restored, hidden = MaskedModule(Copy(), "muon", MaskSpec(share=0.75, block=8), image)(images)
    assert torch.equal(restored == 0, hidden.bool().expand_as(images))
    assert float(hidden.mean()) == pytest.approx(0.75, abs=0.05)
    for axis, side in enumerate(block, start=2):
        edges = hidden.diff(dim=axis).nonzero()[:, axis].unique() + 1
        assert edges.tolist() == list(range(side, hidden.shape[axis], side))


def test_a_run_starts_from_it_on_its_own_fold_alone(masked, tiny):
    start = (*tiny, "init=pretrained", f"init.weights={masked.path}")
    network = prepare(configure(*start, "data.train_patients=1")).build_network()
    images = torch.randn(1, 3, 48, 48)
    torch.testing.assert_close(network.rescale(images), images)
    torch.testing.assert_close(network.encoder.state_dict(), load_file(masked.kept_encoders()[-1]))
    with pytest.raises(UserError, match="trained on patient"):
        prepare(configure(*start, "data.fold=1"))


def test_the_sweep_of_lengths_works_from_it(masked, tiny):
    sweep = ("sweeps=pretraining_length", f"init.weights={masked.path}", "tune=none", "budgets=1")
    few = ("seed=0", "data.fold=0", "trainer.max_steps=2", "study=lengths")
    assert train.main(["-m", *tiny, *sweep, *few]) == 0
    records = [run.read_summary().pretraining for run in run_folders(Path("outputs/lengths"))]
    assert sorted(record.epoch for record in records if record) == [0, 2, 12]
    assert Path("outputs/lengths/report/figures/pretraining.png").exists()


def test_labels_and_held_out_patients_have_no_say(common, small_acdc, tiny, tmp_path):
    """Validation scans are replaced, and training labels moved, in ways that keep the plan."""
    changed = shutil.copytree(small_acdc, tmp_path / "changed")
    held_out = prepare(configure(*tiny)).dataset.split.patients["val"]
    for file in changed.glob("training/*/*.nii.gz"):
        if file.parent.name in held_out or "_gt" in file.name:
            volume = nib.load(file)
            moved = np.roll(np.asarray(volume.dataobj), 3, axis=0)
            nib.save(nib.Nifti1Image(moved, None, volume.header), file)
    short = (*common, "trainer.max_steps=4")
    runs = [pretrained("one", *short), pretrained("other", *short, f"data.root={changed}")]
    first, second = (load_file(run.kept_encoders()[-1]) for run in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_unlabelled_scans_join_in_unless_they_are_held_out(common, small_acdc, tiny, capsys):
    held_out = prepare(configure(*tiny)).dataset.split.patients["val"][0]
    Path("more").mkdir()
    source = small_acdc / f"training/{held_out}/{held_out}_frame01.nii.gz"
    shutil.copy(source, "more/a_copy.nii.gz")
    volume = nib.load(source)
    mirrored = np.asarray(volume.dataobj)[::-1]
    nib.save(nib.Nifti1Image(mirrored, None, volume.header), "more/new.nii.gz")
    pretrained("outputs", *common, "unlabelled=more", "trainer.max_steps=2")
    shown = capsys.readouterr().out
    assert "9 scans" in shown and "a_copy" in shown
