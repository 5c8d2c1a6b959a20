"""`init=finetune`, and handing a result on as one file."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import segexp
from segexp import UserError, export, train
from segexp.cli.compose import configure
from segexp.runs.job import prepare

IDEAS = Path(__file__).parents[1] / "lightning/ideas.py"


@pytest.fixture
def onward(small_acdc, trained_run):
    """Nothing about the network or its input is repeated."""
    data = ("data=acdc", f"data.root={small_acdc}", "logger=none", "trainer.validations=0")
    return (*data, "init=finetune", f"init.weights={trained_run.path}")


@pytest.fixture
def scan(small_acdc):
    return small_acdc / "testing/patient006/patient006_frame01.nii.gz"


def first_logits(*overrides):
    network = prepare(configure(*overrides)).build_network().eval()
    return network(torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(0)))


def test_it_starts_as_the_run_ended_says_so_and_stays_good(onward, trained_run, capsys):
    trained = segexp.load_run(trained_run.path)
    job = prepare(configure(*onward))
    assert job.dataset.plan == trained.plan and job.spec.model == trained.spec.model
    ours = job.build_network().state_dict()
    assert all(torch.equal(ours[k], v) for k, v in trained.network.state_dict().items())
    assert train.main([*onward, "trainer.max_steps=30", "output_dir=on"]) == 0
    assert "whole network" in (shown := capsys.readouterr().out) and "kept: rv, myo, lv" in shown
    (summary,) = Path("on").rglob("summary.json")
    tuned = type(trained_run)(summary.parent)
    before, after = (run.read_summary().scores["val"].mean_dice for run in (trained_run, tuned))
    assert after > before - 0.02
    assert segexp.load_run(tuned.path).plan == trained.plan


def test_outputs_follow_their_classes_by_name(onward, tiny):
    everything = first_logits(*onward)
    torch.testing.assert_close(
        first_logits(*onward, "data.classes=[lv,rv]"), everything[:, [0, 3, 1]]
    )
    for head in ("model.output=softmax", "model.output=sigmoid"):
        lone = segexp.fit(*tiny, head, "data.classes=[lv]", "trainer.max_steps=20")
        from_lone = (*onward, f"init.weights={lone.path}")
        alone, among = first_logits(*from_lone, "data.classes=[lv]"), first_logits(*from_lone)
        torch.testing.assert_close(among[:, [0, 3]], alone)
        assert (among[:, 1] < among[:, 0]).all()  # a new class takes no pixel at first


def test_an_encoder_alone_is_said_to_be_that(tiny, trained_run, capsys):
    start = ("init=pretrained", f"init.weights={trained_run.path}")
    assert train.main([*tiny, *start, "trainer.max_steps=1"]) == 0
    assert "Loaded the encoder of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("data.fold=1", "trained on patient"),
        ("model.depth=4", "'model.depth' has no effect with init=finetune"),
        ("data.spacing_mm=2", "'data.spacing_mm' has no effect"),
        ("init.freeze=true", "without init=pretrained"),
    ],
)
def test_what_cannot_be_is_refused(onward, choice, message):
    with pytest.raises(UserError, match=message):
        prepare(configure(*onward, choice))


def test_an_exported_checkpoint_names_nothing_and_does_all_that_the_run_did(
    trained_run, onward, scan, small_acdc
):
    assert export.main([f"run={trained_run.path}", "output=model.ckpt"]) == 0
    with zipfile.ZipFile("model.ckpt") as archive:
        described = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    for secret in (small_acdc.name, trained_run.study.parent.name, "patient", "optimizer"):
        assert secret.encode() not in described
    assert Path("model.ckpt").stat().st_size < trained_run.checkpoint.stat().st_size / 2
    expected = segexp.load_run(trained_run.path).predict(scan)
    assert np.array_equal(segexp.load_run("model.ckpt").predict(scan), expected)
    from_file = (*onward, "init.weights=model.ckpt")
    assert torch.equal(first_logits(*from_file), first_logits(*onward))
    with pytest.raises(UserError, match="trained on patient"):
        prepare(configure(*from_file, "data.fold=1"))


@pytest.mark.parametrize(
    "choices",
    [
        ("block=handed_on:Excited", "model.channels=8", "model.depth=2"),
        ("model=handed_on:OneSize",),
    ],
)
def test_onnx_predicts_without_the_users_module(tiny, scan, tmp_path, monkeypatch, choices):
    pytest.importorskip("onnxscript")
    (code := tmp_path / "code").mkdir()
    shutil.copy(IDEAS, code / "handed_on.py")
    monkeypatch.syspath_prepend(code)
    monkeypatch.delitem(sys.modules, "handed_on", raising=False)
    common = [one for one in tiny if not one.startswith("model.")]
    run = segexp.fit(*common, *choices, "trainer.max_steps=80", "trainer.precision=fp32")
    assert export.main([f"run={run.path}", "output=fresh/model.onnx"]) == 0
    expected = segexp.load_run(run.path, largest_component=False).predict(scan)
    shutil.rmtree(code)

    predict = ["-m", "segexp.predict", "run=model.onnx", f"input={scan}", "output=labels"]
    command = [sys.executable, *predict, "largest_component=false"]
    done = subprocess.run(command, cwd="fresh", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert expected.any()
    assert np.mean(nib.load(f"fresh/labels/{scan.name}").get_fdata() == expected) > 0.9999


def test_a_file_that_is_no_model_is_named():
    pytest.importorskip("onnxruntime")
    Path("model.onnx").write_bytes(b"not a model")
    with pytest.raises(UserError, match=r"Cannot read model\.onnx"):
        segexp.load_run("model.onnx")
