"""W&B as on a new machine, for tests of what it would do. Nothing can start or connect."""

import os
import socket

import pytest
import wandb
from wandb.sdk.lib import wbauth
from wandb.sdk.lib.service import service_connection

KEY = "s3cr3t00" * 5


@pytest.fixture
def fresh_wandb(tmp_path, monkeypatch):
    def forget():
        wandb.teardown()
        wbauth.unauthenticate_session(update_settings=False)

    for name in list(os.environ):
        if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING":
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connects"))
    monkeypatch.setattr(service_connection, "connect_to_service", lambda *_: pytest.fail("starts"))
    forget()
    yield
    forget()


def log_in():
    """What `wandb login` does once the server has accepted the key."""
    wbauth.write_netrc_auth(host=wandb.Settings().base_url, api_key=KEY)
