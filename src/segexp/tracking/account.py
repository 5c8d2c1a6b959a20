"""Where W&B would send a run. Its own settings decide, and segexp only ever narrows them.

Asking loads W&B's process-wide state, so only the sender's process and `dashboard` ask.
"""

import logging
from dataclasses import dataclass
from typing import Literal

import wandb
from wandb.sdk import wandb_setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Account:
    mode: Literal["online", "offline", "disabled"]
    why_not_online: str
    project: str
    entity: str | None


def find_account(project: str | None, entity: str | None, *, offline: bool = False) -> Account:
    """From W&B's settings files, its variables and `wandb login`. Never prompts or connects."""
    settings = wandb_setup.singleton().settings  # `wandb.setup()` would also start its service
    names = project or settings.project or "segexp", entity or settings.entity
    if settings.mode == "disabled":
        return Account("disabled", "`wandb disabled` or WANDB_MODE turns W&B off", *names)
    if settings.mode in ("offline", "dryrun"):
        return Account("offline", "`wandb offline` or WANDB_MODE keeps W&B offline", *names)
    if offline:
        return Account("offline", "logger.offline keeps W&B offline", *names)
    settings.silent = True  # or W&B asks its server for the user's name, to greet them
    try:
        has_key = wandb.login(prompt=False, verify=False)
    except wandb.errors.AuthenticationError as error:
        log.warning("W&B stays offline: %s", error)
        has_key = False
    if not has_key:
        return Account("offline", "W&B has no key from `wandb login` or WANDB_API_KEY", *names)
    return Account("online", "", *names)
