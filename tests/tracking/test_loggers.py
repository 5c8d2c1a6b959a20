"""What reaches W&B, read back from offline runs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import wandb
from fresh_wandb import KEY

import segexp
from segexp import train
from segexp.records.folders import run_folders
from segexp.records.tables import read_table
from segexp.specs.logger import LoggerSpec
from segexp.specs.report import DashboardSpec
from segexp.tracking.channels import SenderConnection, shared_sender
from segexp.tracking.dashboard import create_dashboard
from segexp.tracking.loggers import log_histograms, open_logger
from segexp.tracking.privacy import PrivacyFilter
from segexp.tracking.wandb_logger import PrivateWandbLogger

SECRET = "Mustermann"
PLUGIN = """
from segexp.models.sampling import MaxPool

class Pool(MaxPool):
    def __init__(self, in_channels, level_channels, who, gain):
        super().__init__(in_channels, level_channels)
        self.scale = gain * len(who)

    def forward(self, x):
        return super().forward(x) * self.scale
"""


@pytest.fixture(autouse=True)
def _own_staging_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path_factory.mktemp("staging")))
    monkeypatch.setenv("WANDB_CACHE_DIR", os.environ["WANDB_DATA_DIR"])


def wandb_command(*arguments):
    command = [sys.executable, "-m", "wandb", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout or done.stderr


def logged(folder):
    (part,) = folder.glob("wandb/offline-*")
    return wandb_command("leet", "inspect", "--json", part)


def opened(name="wandb", folder=Path()):
    return open_logger(LoggerSpec(name=name), folder, PrivacyFilter(Path()), "study", "variant", {})


def merged(log, kind, *path):
    values = {}
    for record in map(json.loads, log.splitlines()):
        if record["type"] == kind:
            for key in (kind, *path):
                record = record[key]
            values |= record
    return values


def test_wandb_gets_what_the_dashboard_needs(tiny, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    run = segexp.fit(*tiny, "trainer.max_steps=10", "logger=wandb", "skip=repeat", "study=mine")
    log, summary = logged(run.path), run.read_summary()
    found = {
        "history": merged(log, "history", "item"),
        "summary": merged(log, "summary", "update"),
        "config": merged(log, "run", "config", "update"),
    }
    assert found["summary"]["final/val/mean_dice"] == summary.scores["val"].mean_dice
    assert found["config"]["axis_skip"] == "repeat"
    names = merged(log, "run")
    assert (names["run_group"], names["display_name"]) == ("mine", summary.variant)
    assert "host" not in names

    pytest.importorskip("wandb_workspaces")
    dashboard = create_dashboard(DashboardSpec(study="outputs/mine", dry_run=True))
    wandb.teardown()
    for source, values in found.items():
        assert dashboard.keys(source)
        assert dashboard.keys(source) <= set(values)


def test_no_planted_string_is_anywhere_in_a_studys_records(tiny, small_acdc, tmp_path, monkeypatch):
    root = tmp_path / f"{SECRET}_scans"
    for patient in small_acdc.glob("training/*"):
        for kind, suffix in (("images", ""), ("labels", "_gt")):
            (root / kind).mkdir(parents=True, exist_ok=True)
            source = patient / f"{patient.name}_frame01{suffix}.nii.gz"
            shutil.copy(source, root / kind / f"{SECRET}{patient.name[-3:]}.nii.gz")
    Path(f"{SECRET}.yaml").write_text(
        json.dumps(
            {"train": [f"{SECRET}00{n}" for n in "123"], "val": [f"{SECRET}00{n}" for n in "45"]}
        )
    )
    Path("planted.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_HOST", f"{SECRET}-laptop")
    arguments = [one for one in tiny if not one.startswith(("data=", "data.root", "logger"))]
    arguments += ["data=folder", f"data.root={root}", f"data.patient_pattern=({SECRET}\\d+)"]
    arguments += [f"data.split={SECRET}.yaml", f"output_dir={SECRET}_out", "trainer.max_steps=3"]
    arguments += ["downsampling.name=planted:Pool", "++downsampling.options.gain=0.1"]
    arguments += [f"++downsampling.options.who={SECRET},Erika{SECRET}", "hydra/launcher=basic"]
    assert train.main(["-m", *arguments]) in (0, 3)

    (study,) = Path(f"{SECRET}_out").glob("[!.]*")
    assert SECRET in study.name
    parts = list(study.rglob("offline-run-*"))
    assert len(parts) == 3  # two runs, and the verdicts
    staged = Path(os.environ["WANDB_DATA_DIR"])
    files = [f for part in [*parts, staged] for f in part.rglob("*") if f.parent.name != "logs"]
    sent = b"".join(file.read_bytes() for file in files if file.is_file())
    assert b'"verdict"' in sent and b"downsampling.options.who=hidden-" in sent
    for private in (SECRET, KEY, str(tmp_path), ".png"):
        assert private.encode() not in sent
    runs = [merged(logged(part.parents[1]), "run") for part in parts]
    assert len({run["run_group"] for run in runs}) == 1
    assert len({run["display_name"] for run in runs}) == 3
    assert socket.gethostname() not in [run.get("host") for run in runs]

    # The manual's command for uploading finds every part.
    manual = (Path(__file__).parents[2] / "docs/wandb.md").read_text()
    [command] = [line for line in manual.splitlines() if line.startswith("wandb sync STUDY")]
    folders = [f for glob in command.split()[2:] for f in study.glob(glob.removeprefix("STUDY/"))]
    assert len(run_folders(study)) == 2
    assert "3 run(s)" in wandb_command("sync", "--dry-run", *folders)


def test_images_cases_and_the_checkpoint_go_on_request(tiny):
    asked = [f"logger.{extra}=true" for extra in ("images", "cases", "checkpoint")]
    log = logged(segexp.fit(*tiny, "trainer.max_steps=3", "logger=wandb", *asked).path)
    for expected in ("overlays/worst", "cases.table.json", "last.ckpt"):
        assert expected in log


def test_a_resumed_run_is_one_run_in_two_parts_that_both_resume():
    for step in (1, 2):
        with opened() as logger:
            logger.log_metrics({"train/loss": 0.5}, step)
            logger.finalize("success")  # as Lightning does before the scores exist
            logger.log_summary({"final/val/mean_dice": step / 10})
    logs = [wandb_command("leet", "inspect", "--json", p) for p in Path().glob("wandb/offline-*")]
    runs = [merged(log, "run") for log in logs]
    assert len({run["run_id"] for run in runs}) == 1
    assert [run["resume"] for run in runs] == [True, True]
    assert {merged(log, "summary", "update")["final/val/mean_dice"] for log in logs} == {0.1, 0.2}


def test_wandb_disabled_leaves_no_record(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", "absent")
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = disabled\n")
    with opened(folder=Path("run")) as logger:
        logger.log_metrics({"train/loss": 0.5}, 1)
    assert not Path("run").exists()


def test_a_programs_own_wandb_setup_narrows_too(monkeypatch):
    sent = {}
    monkeypatch.setattr(PrivateWandbLogger, "_send", lambda _, kind, values: sent.update(values))
    monkeypatch.setattr("segexp.tracking.wandb_run._SECONDS_TO_UPLOAD", 0)
    wandb.teardown()
    wandb.setup(wandb.Settings(mode="disabled"))
    try:
        with opened():
            assert sent["account"]["offline"]
    finally:
        wandb.teardown()


def test_a_wandb_failure_loses_no_run(tiny, capfd):
    run = segexp.fit(*tiny, "trainer.max_steps=3", "logger=wandb", "logger.project=no/slashes")
    assert run.read_summary().steps == 3
    assert "W&B failed" in capfd.readouterr().err


def test_a_sender_that_hangs_holds_up_nothing(monkeypatch):
    monkeypatch.setattr("segexp.tracking.wandb_run._SECONDS_TO_UPLOAD", 0.1)
    with opened() as logger:
        logger._channel.process.send_signal(signal.SIGSTOP)
        for step in range(5000):  # far more than a pipe holds
            logger.log_metrics({"train/loss": 0.5}, step)
    assert logger._channel.process.returncode == -signal.SIGKILL


def test_csv_gets_the_curves_and_the_final_scores(tiny):
    run = segexp.fit(*tiny, "trainer.max_steps=10", "logger=csv")
    table = read_table(run.path / "csv/version_0/metrics.csv")
    assert table[["train/loss", "train/lr", "val/mean_dice"]].notna().any().all()
    final = table["final/val/mean_dice"].dropna().item()
    assert final == pytest.approx(run.read_summary().scores["val"].mean_dice)


def test_tensorboard_gets_curves_and_histograms():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with opened("tensorboard") as logger:
        logger.log_metrics({"train/loss": 0.5}, 7)
        log_histograms(logger, {"gradients": (np.array([1, 2]), np.array([0.0, 1, 2]))}, 7)
    read = events.EventAccumulator("tensorboard").Reload()
    assert [(event.step, event.value) for event in read.Scalars("train/loss")] == [(7, 0.5)]
    assert read.Histograms("gradients")[0].histogram_value.bucket == [1, 2]


def test_a_killed_run_leaves_a_whole_record_that_says_it_failed():
    with opened() as logger:
        logger.log_metrics({"train/loss": 0.5}, 1)
        logger._writer.submit(logger._channel.input.close).result()  # as when training dies
        logger._channel.wait(60)
    log = logged(Path())
    assert merged(log, "history", "item")["train/loss"] == 0.5
    assert merged(log, "exit")["exit_code"] == 1


def test_runs_that_share_a_sender_keep_their_own_records_and_fates():
    with shared_sender(), opened(folder=Path("a")) as kept, opened(folder=Path("b")) as killed:
        assert isinstance(kept._channel, SenderConnection)
        kept.log_metrics({"train/loss": 0.25}, 1)
        killed.log_metrics({"train/loss": 0.5}, 1)
        killed._writer.submit(killed._channel.socket.shutdown, socket.SHUT_WR).result()
        kept.log_metrics({"train/lr": 0.125}, 2)
    logs = [logged(Path(name)) for name in "ab"]
    histories = [merged(log, "history", "item") for log in logs]
    assert [(h["train/loss"], h.get("train/lr")) for h in histories] == [(0.25, 0.125), (0.5, None)]
    assert [merged(log, "exit").get("exit_code", 0) for log in logs] == [0, 1]


def test_a_run_whose_study_has_lost_its_sender_starts_its_own(monkeypatch):
    monkeypatch.setenv("SEGEXP_WANDB_SENDER", "gone")
    with opened() as logger:
        logger.log_metrics({"train/loss": 0.5}, 1)
    assert merged(logged(Path()), "history", "item")["train/loss"] == 0.5
