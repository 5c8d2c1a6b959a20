"""U-Net experiments on medical images, with verdicts that survive another seed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segexp.cli.compose import fit as fit
    from segexp.data.modules.segmentation import ACDCDataModule as ACDCDataModule
    from segexp.data.modules.segmentation import FolderDataModule as FolderDataModule
    from segexp.data.modules.segmentation import SynapseDataModule as SynapseDataModule
    from segexp.errors import UserError as UserError
    from segexp.inference.loading import load_run as load_run
    from segexp.metrics.cases import score as score
    from segexp.models.blocks import PlainBlock as PlainBlock
    from segexp.models.unet import UNet as UNet
    from segexp.statistics.comparison import compare as compare
    from segexp.training.segmentation import SegmentationModule as SegmentationModule

# Resolved on first use, so that `--help` and `report` never wait for torch.
_HOMES = {
    "ACDCDataModule": "segexp.data.modules.segmentation",
    "FolderDataModule": "segexp.data.modules.segmentation",
    "PlainBlock": "segexp.models.blocks",
    "SegmentationModule": "segexp.training.segmentation",
    "SynapseDataModule": "segexp.data.modules.segmentation",
    "UNet": "segexp.models.unet",
    "UserError": "segexp.errors",
    "compare": "segexp.statistics.comparison",
    "fit": "segexp.cli.compose",
    "load_run": "segexp.inference.loading",
    "score": "segexp.metrics.cases",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segexp' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
