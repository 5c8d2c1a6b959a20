"""What reaches W&B, read back from offline runs."""

import json
import subprocess
import sys

import pytest
import wandb

import segexp
from segexp.specs.logger import LoggerSpec
from segexp.specs.report import DashboardSpec
from segexp.tracking.dashboard import create_dashboard
from segexp.tracking.tracker import choose_mode

KEY = "s3cr3t00" * 5


def logged(run):
    (folder,) = run.path.glob("wandb/offline-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def merged(log, kind, *path):
    values = {}
    for record in map(json.loads, log.splitlines()):
        if record["type"] == kind:
            for key in (kind, *path):
                record = record[key]
            values |= record
    return values


def test_wandb_gets_what_the_dashboard_needs_and_nothing_private(tiny, small_acdc, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    run = segexp.fit(*tiny, "trainer.max_steps=10", "logger=wandb", "skip=repeat", "study=mine")
    log, summary = logged(run), run.read_summary()
    found = {
        "history": merged(log, "history", "item"),
        "summary": merged(log, "summary", "update"),
        "config": merged(log, "run", "config", "update"),
    }
    assert found["summary"]["final/val/mean_dice"] == summary.scores["val"].mean_dice
    assert found["config"]["axis_skip"] == "repeat"
    names = merged(log, "run")
    assert (names["run_group"], names["display_name"]) == ("mine", summary.variant)

    dashboard = create_dashboard(DashboardSpec(study="outputs/mine", dry_run=True))
    for source, values in found.items():
        assert dashboard.keys(source)
        assert dashboard.keys(source) <= set(values)

    for private in ("patient0", str(small_acdc), KEY, ".png"):
        assert private not in log
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_images_cases_and_the_checkpoint_go_on_request(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    asked = [f"logger.{extra}=true" for extra in ("images", "cases", "checkpoint")]
    log = logged(segexp.fit(*tiny, "trainer.max_steps=3", "logger=wandb", *asked))
    for expected in ("overlays/worst", "cases.table.json", "last.ckpt"):
        assert expected in log


def test_a_wandb_failure_loses_no_run(tiny, monkeypatch):
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    assert segexp.fit(*tiny, "trainer.max_steps=3", "logger=wandb").read_summary().steps == 3


@pytest.mark.parametrize(
    ("environment", "spec", "mode"),
    [
        ({}, {}, "offline"),
        ({"WANDB_MODE": "online"}, {}, "offline"),
        ({"WANDB_API_KEY": KEY}, {}, "online"),
        ({"WANDB_API_KEY": KEY}, {"offline": True}, "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}, {}, "offline"),
        ({"WANDB_API_KEY": KEY}, {"name": "none"}, "disabled"),
    ],
)
def test_online_only_with_a_key(environment, spec, mode, monkeypatch):
    monkeypatch.setattr("os.environ", {"NETRC": "absent", **environment})
    assert choose_mode(LoggerSpec(**spec)) == mode
