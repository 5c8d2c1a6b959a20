"""Patches of scans without labels, for masked pretraining."""

from functools import partial
from typing import Any

from segexp.data.modules.segmentation import SegmentationDataModule
from segexp.data.modules.stream import Batches

_VALIDATION_BATCHES = 8
_FAR_POSITION = 2**30  # no training gets this far into the stream


class UnlabelledDataModule(SegmentationDataModule):
    def val_dataloader(self) -> Any:
        """Other patches of the training scans, since held-out patients must stay unseen."""
        return Batches(_VALIDATION_BATCHES, partial(self.batches_from, _FAR_POSITION))
