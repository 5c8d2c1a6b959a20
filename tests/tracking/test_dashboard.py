import json
from pathlib import Path

import pytest
import wandb
from fresh_wandb import fresh_wandb, log_in  # noqa: F401
from reporting.generated_study import GeneratedStudy, Variant

from segexp import UserError
from segexp.specs.report import DashboardSpec
from segexp.tracking.dashboard import create_dashboard, print_dashboard
from segexp.tracking.privacy import PrivacyFilter

NAME = 'Ann\'s "depth=2+3" study'


@pytest.fixture(autouse=True)
def saves(fresh_wandb, monkeypatch):  # noqa: F811
    """Stands in for W&B's service, which no test may reach."""
    workspace = pytest.importorskip("wandb_workspaces.workspaces").Workspace
    saved = []

    def save(self):
        if self.project == "unknown":
            raise ValueError("project not found")
        saved.append(self)
        return self

    monkeypatch.setattr(workspace, "save", save)
    monkeypatch.setattr(workspace, "url", "the url")
    return saved


@pytest.fixture
def study(tmp_path):
    variants = {f"d{depth}": Variant(axes={"model.depth": depth}) for depth in (2, 3)}
    return str(GeneratedStudy(tmp_path / NAME).sweep(variants, seeds=1))


def test_a_dry_run_builds_the_workspace_from_the_keys_it_declares(study, saves, capsys):
    dashboard = create_dashboard(DashboardSpec(study=study, dry_run=True))
    assert (saves, dashboard.url) == ([], None)
    assert dashboard.keys("config") == {"variant", "seed", "axis_model_depth"}
    assert {"step", "train/loss", "val/dice/myo"} <= dashboard.keys("history")
    assert {"final/val/dice/rv", "train_flops"} <= dashboard.keys("summary")
    sent = dashboard.workspace._to_model().spec.model_dump_json(by_alias=True, exclude_none=True)
    for source in ("history", "summary", "config"):
        assert all(key in sent for key in dashboard.keys(source))
    [runs] = json.loads(sent)["section"]["runSets"]
    assert json.dumps(NAME) in json.dumps(runs["filters"])
    print_dashboard(dashboard)
    assert "nothing was sent" in capsys.readouterr().out


def test_saving_needs_a_login_an_entity_and_to_be_online(study, saves, monkeypatch):
    spec = DashboardSpec(study=study)
    with pytest.raises(UserError, match="wandb login"):
        create_dashboard(spec)
    log_in()
    with pytest.raises(UserError, match="WANDB_ENTITY"):
        create_dashboard(spec)
    monkeypatch.setenv("WANDB_ENTITY", "made-up")
    wandb.teardown()
    assert create_dashboard(spec).url == "the url"
    with pytest.raises(UserError, match="made-up/unknown: project not found"):
        create_dashboard(DashboardSpec(study=study, project="unknown"))
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    wandb.teardown()
    with pytest.raises(UserError, match="wandb offline"):
        create_dashboard(spec)
    assert [(saved.entity, saved.project) for saved in saves] == [("made-up", "segexp")]


def test_the_workspace_finds_a_study_under_the_name_that_its_runs_were_sent_with(tmp_path):
    name = "folder-init-data.patient_pattern=(Mustermann)"
    study = GeneratedStudy(tmp_path / name).sweep({"a": Variant()}, seeds=1)
    workspace = create_dashboard(DashboardSpec(study=str(study), dry_run=True)).workspace
    sent = workspace.name + workspace._to_model().spec.model_dump_json()
    assert "Mustermann" not in sent
    assert PrivacyFilter(study).name(name) in sent
