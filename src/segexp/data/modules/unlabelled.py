"""Patches of scans without labels, for masked pretraining."""

from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor

from segexp.data.modules.segmentation import SegmentationDataModule
from segexp.data.modules.stream import Batches

_VALIDATION_BATCHES = 8
_FAR_POSITION = 2**30  # no training gets this far into the stream


class UnlabelledDataModule(SegmentationDataModule):
    def val_dataloader(self) -> Any:
        """Other patches of the training scans, since held-out patients must stay unseen."""
        return Batches(_VALIDATION_BATCHES, self._validation_batches.__iter__)

    @cached_property
    def _validation_batches(self) -> list[dict[str, Tensor]]:
        on_the_host = SegmentationDataModule(self.dataset, self.augment, self.seed)
        return list(islice(on_the_host.batches_from(_FAR_POSITION), _VALIDATION_BATCHES))
