"""U-Net experiments on medical images, with verdicts that survive another seed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segexp.cli.compose import fit
    from segexp.errors import UserError
    from segexp.inference.loading import load_run
    from segexp.metrics.cases import score
    from segexp.models.unet import UNet
    from segexp.statistics.comparison import compare

__all__ = ["UNet", "UserError", "compare", "fit", "load_run", "score"]

# Resolved on first use, so that `--help` and `report` never wait for torch.
_HOMES = {
    "UNet": "segexp.models.unet",
    "UserError": "segexp.errors",
    "compare": "segexp.statistics.comparison",
    "fit": "segexp.cli.compose",
    "load_run": "segexp.inference.loading",
    "score": "segexp.metrics.cases",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segexp' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
