"""Whether a run would go online. No run is started."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from fresh_wandb import KEY, fresh_wandb, log_in  # noqa: F401
from wandb import teardown
from wandb.cli.cli import cli

from segexp.tracking.account import find_account

pytestmark = pytest.mark.usefixtures("fresh_wandb")


def mode(**options):
    teardown()
    return find_account(None, None, **options).mode


@pytest.mark.parametrize(
    ("environment", "offline", "expected"),
    [
        ({}, False, "offline"),
        ({"WANDB_MODE": "online"}, False, "offline"),
        ({"WANDB_API_KEY": KEY}, False, "online"),
        ({"WANDB_API_KEY": KEY}, True, "offline"),
        ({"WANDB_API_KEY": "not a key"}, False, "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}, False, "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "dryrun"}, False, "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}, True, "disabled"),
    ],
)
def test_online_only_with_a_key_and_no_word_against_it(environment, offline, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert mode(offline=offline) == expected


@pytest.mark.parametrize("command", ["offline", "disabled"])
def test_wandbs_own_commands_decide(command, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert CliRunner().invoke(cli, [command]).exit_code == 0
    assert mode() == command
    assert CliRunner().invoke(cli, ["online"]).exit_code == 0
    assert mode() == "online"


def test_a_login_counts():
    log_in()
    assert mode() == "online"


def test_project_and_entity_come_from_wandbs_settings_unless_given():
    assert find_account(None, None).project == "segexp"
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nproject = hearts\nentity = lab\n")
    teardown()
    found, given = find_account(None, None), find_account("livers", "me")
    assert (found.project, found.entity) == ("hearts", "lab")
    assert (given.project, given.entity) == ("livers", "me")
