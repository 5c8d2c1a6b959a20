"""Creating timm's feature extractors by name."""

import difflib
from typing import Any

from segexp.errors import UserError, import_extra


def create_features(name: str, in_channels: int, *, from_hub: bool = False) -> Any:
    timm = import_extra("timm", "encoders")
    name = name.removeprefix("timm/")
    # Also keeps out `hf-hub:` names, with which merely loading a run would download a config.
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "timm.list_models() names them."
        raise UserError(f"timm has no model '{name}'. {hint}")
    try:
        return timm.create_model(name, from_hub, features_only=True, in_chans=in_channels)
    except Exception as error:  # each family, and the hub's client, raises its own kinds
        job = "get the hub weights of" if from_hub else "build a feature encoder from"
        raise UserError(f"Cannot {job} {name}: {str(error).partition(chr(10))[0]}") from error
