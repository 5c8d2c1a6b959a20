"""What users type, and what they are told."""

import subprocess
import sys

import pytest

from segexp.__main__ import VERBS, main
from segexp.cli.compose import configure
from segexp.cli.verb import env_file


@pytest.mark.parametrize("verb", VERBS)
def test_help_shows_options_and_two_examples_without_loading_torch(verb):
    command = [sys.executable, "-X", "importtime", "-m", f"segexp.{verb}", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Options:" in done.stdout
    assert done.stdout.count(f"segexp {verb}") + done.stdout.count(f"segexp.{verb}") >= 2
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train model.dept=3", "Did you mean 'model.depth'"),
        ("train +model.dept=3", "Unknown option 'model.dept'"),
        ("train downsampling=maxpol", "Did you mean 'maxpool'"),
        ("train model.norm=bach", "'batch'"),
        ("train model.width=64", "model.channels=64"),
        ("train data=acdc", "needs data.root"),
        ("train data=acdc data.root=nowhere", "nowhere is not a folder"),
        ("train data.root=.", "data=acdc"),
        ("train seed=0,1", "-m"),
        ("train optim.lr=-1", "greater than 0"),
        ("train TINY model.depth=8", "Lower model.depth"),
        (
            "train TINY model=resnet50_unet model.depth=5 model.encoder=inception_v3",
            "fails on a 48 x 48 patch",
        ),
        ("report", "'study' is required"),
        ("report study=nowhere", "nowhere"),
        ("dashboard stduy=x", "Did you mean 'study'"),
    ],
)
def test_a_mistake_gets_one_short_message_before_any_training(
    arguments, message, tiny, capsys, tmp_path
):
    words = [w for word in arguments.split() for w in (tiny if word == "TINY" else [word])]
    assert main(words) == 2
    error = capsys.readouterr().err
    assert error.startswith("Error: ")
    assert message in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_run_prints_its_scores_and_folder_and_no_library_noise(tiny, segexp_process):
    done = segexp_process("train", *tiny, "trainer.max_steps=150", "logger=wandb")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Dice" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Run folder: outputs/acdc/")


def test_the_phantom_is_the_default_and_says_that_it_is_synthetic(capsys, tmp_path):
    main(["train", "trainer.max_steps=2", "model.channels=4", "logger=none"])
    assert "The data are synthetic" in capsys.readouterr().out
    (summary,) = tmp_path.glob("outputs/phantom/*/*/summary.json")
    assert '"synthetic": true' in summary.read_text()


def test_a_run_that_diverges_says_so_in_its_exit_code(tiny, capsys):
    unstable = ("optim=sgd", "optim.lr=1e4", "model.norm=none", "trainer.max_steps=40")
    assert main(["train", *tiny, *unstable]) == 3
    assert "diverged" in capsys.readouterr().out


def test_a_closed_pipe_is_not_an_error():
    command = [sys.executable, "-m", "segexp", "train", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    "content",
    [
        b"ACDC_ROOT=my data\n",
        b"\xef\xbb\xbfACDC_ROOT=my data\r\nOTHER=1\r\n",
        b"# roots\r\n  ACDC_ROOT = 'my data'  \r\n",
        b"export ACDC_ROOT=my data",
        b"acdc_root=my data\n",
    ],
)
def test_env_files_as_people_save_them(content, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    (tmp_path / ".env").write_bytes(content)
    with env_file():
        assert configure("data=acdc").data.root == "my data"
