"""Where W&B would send a run. Its own settings decide, and segexp only ever narrows them.

Asking loads W&B's process-wide state, so only the sender's process and `dashboard` ask.
"""

from dataclasses import dataclass
from typing import Literal

import wandb
from wandb.sdk import wandb_setup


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
    if not wandb.login(prompt=False, verify=False):
        return Account("offline", "W&B has no key from `wandb login` or WANDB_API_KEY", *names)
    return Account("online", "", *names)
