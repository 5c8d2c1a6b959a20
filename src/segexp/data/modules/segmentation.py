"""Augmented training patches, and whole cases to validate and test on."""

from collections.abc import Generator, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, Slices
from segexp.data.cache import cached_cases
from segexp.data.dataset import Dataset, open_dataset
from segexp.data.grid import as_input, neighbours
from segexp.data.labels import IGNORED
from segexp.data.modules.steps import build_step
from segexp.data.modules.stream import StreamDataModule
from segexp.data.readers.base import Case
from segexp.data.windows import sent, windows_of
from segexp.files import digest
from segexp.graphs import GraphedStep
from segexp.seeds import derive_seed
from segexp.specs.augment import AugmentSpec
from segexp.specs.data import DataSpec
from segexp.specs.presets import Choice, choose, read_config

_STEPS_PER_BLOCK = 64  # drawn at once, since a GPU's step takes less time than drawing it alone
_SIZE_STEP = 32  # whole slices are padded to multiples of this, which most networks take


class CaseSource:
    """Where a validation batch came from, so that it can be scored on its untouched labels."""

    def __init__(self, dataset: Dataset, case: Case, held_out: bool) -> None:
        self.dataset, self.case, self.held_out = dataset, case, held_out


class SegmentationDataModule(StreamDataModule):
    """A batch is a dict with `image` (batch, channels, *patch_size) and `label`, class indices
    (batch, 1, *patch_size) in which 255 is ignored.

    A training batch also has `target`, each class's probability. Any other batch is one case,
    whose name is `case`: all its slices in 2D, and one volume in 3D.
    """

    def __init__(
        self,
        dataset: Dataset,
        augment: Choice | AugmentSpec = "default",
        seed: int = 0,
        validation_cases: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        dataset.require("train")
        super().__init__(dataset.patches_per_epoch, dataset.batch_size)
        self.dataset, self.plan, self.seed = dataset, dataset.plan, seed
        self.augment = choose(AugmentSpec, "augment", augment)
        self.validation_cases, self.cuda_graphs = validation_cases, cuda_graphs
        self.in_channels, self.num_classes = self.plan.in_channels, len(self.plan.classes) + 1
        self.class_names = ["background", *self.plan.class_names]

    def batches_from(self, position: int) -> Generator[dict[str, Tensor]]:
        """The host picks the patches and draws a few numbers, and the device makes the batch."""
        dataset, device, cases = self.dataset, self.device, self.dataset.cases("train")
        context_steps = [self.plan.context_step(dataset.slice_gap_mm(case)) for case in cases]
        slices = Slices(cached_cases(dataset, cases), context_steps)
        near, block_size = dataset.spec.foreground_share, _STEPS_PER_BLOCK * self.batch_size
        sampler = PatchSampler(slices, self.plan, block_size, near, self.seed)
        augmenter = Augmenter(self.augment, self.plan, device)
        windows = windows_of(slices, augmenter.window_size, device)
        users_step, share = build_step(self.augment), self.share

        def orders() -> Iterator[tuple[Tensor, Tensor]]:
            first, skipped = divmod(position, _STEPS_PER_BLOCK)
            by_step = _STEPS_PER_BLOCK, self.batch_size, -1
            for block in count(first):
                ours = slice(skipped if block == first else 0, None), share
                places = sampler.places(block, augmenter.window_depth).reshape(by_step)[ours]
                draws = augmenter.draw(self.seed, block, block_size).view(by_step)[ours]
                yield from zip(windows.sent(places), sent(draws, device), strict=True)

        def materialise(places: Tensor, draws: Tensor) -> dict[str, Tensor]:
            return self._batch(*augmenter(windows.cut(places), draws))

        graphed = device.type == "cuda" and self.cuda_graphs
        make = GraphedStep(materialise, device) if graphed else materialise
        for step, order in enumerate(orders(), start=position):
            batch = make(*order)
            if graphed:  # a graph writes over its outputs
                batch = {key: part.clone() for key, part in batch.items()}
            if users_step:
                seed = derive_seed(self.seed, "user's augmentation", f"{step}/{share.start}")
                batch = self._batch(*users_step(batch["image"], batch["target"], seed))
            yield batch

    def val_dataloader(self) -> DataLoader | list:
        """With `validation_cases`, those few; of the training cases if none else has a label."""
        cases, surveys = self.dataset.cases("val"), self.dataset.surveys
        if self.validation_cases is None:
            return self._whole_cases(cases) if cases else []
        held_out = any(surveys[case].labels for case in cases)
        cases = cases if held_out else self.dataset.cases("train")
        cases.sort(key=lambda case: (not surveys[case].labels, digest(case.name)))
        return self._whole_cases(cases[: self.validation_cases], held_out)

    def test_dataloader(self) -> DataLoader:
        self.dataset.require("test")
        return self._whole_cases(self.dataset.cases("test"))

    def predict_dataloader(self) -> DataLoader:
        """The test cases, or if there are none the validation cases."""
        return self._whole_cases(self.dataset.cases("test") or self.dataset.cases("val"))

    def describe(self) -> dict[str, Any]:
        """Plain values for a checkpoint: what the network's input is, and what it has seen."""
        config = {"data": self.dataset.spec, "augment": self.augment}
        return {
            "config": {name: spec.model_dump(mode="json") for name, spec in config.items()},
            "plan": self.plan.model_dump(mode="json"),
            # Hashes, so that reuse of the weights can be checked for leaks without any names.
            "train_scans": sorted(self.dataset.training_identities()),
        }

    def _batch(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        likeliest, labels = targets.max(1, keepdim=True)
        if self.plan.ignore_label is not None:
            labels = labels.where(likeliest > 0, IGNORED)
        images = images.clone(memory_format=torch.contiguous_format)
        return {"image": images, "label": labels, "target": targets}

    def _whole_cases(self, cases: Sequence[Case], held_out: bool = True) -> DataLoader:
        sources: Any = [CaseSource(self.dataset, case, held_out) for case in cases]
        return DataLoader(sources, batch_size=None, collate_fn=_whole_case)


def _whole_case(source: Any) -> dict[str, Any]:
    plan = source.dataset.plan
    (cached,) = cached_cases(source.dataset, [source.case])
    slices = torch.from_numpy(cached.read()).float()
    slices = F.pad(slices, [pad for side in slices.shape[:1:-1] for pad in (0, -side % _SIZE_STEP)])
    if plan.spatial_dims == 2:
        step = plan.context_step(source.dataset.slice_gap_mm(source.case))
        stacks = slices[:, :-1][neighbours(np.arange(len(slices)), len(slices), plan.context, step)]
        labels = slices[:, -1:]
    else:  # a network takes multiples of its patch's depth
        slices = torch.cat([slices, slices[-1:].expand(-len(slices) % plan.patch[0], -1, -1, -1)])
        stacks, labels = slices[None, :, :-1], slices[None, None, :, -1]
    images = as_input(stacks.flatten(1, 2), plan).contiguous()
    return {"image": images, "label": labels.long(), "case": source.case.name, "source": source}


class _NamedDataModule(SegmentationDataModule):
    """
    Args:
        root: The dataset's folder, as downloaded.
        fold: The fold to validate on, or "all".
        batch_size: Patches per batch, over all devices; by default it suits the patch.
        patch_size: Training patch in pixels; by default it suits the structures.
        augment: "default", "upright", "strong", "hidy", "none", or a dict of `augment.*` values.
        seed: Decides the order of patches and their augmentation, but never the split.
        validation_cases: Validate on only this many cases, which is quicker.
        **options: Any other `data.*` option of the command line, such as `spatial_dims=3`.
    """

    reader: str

    def __init__(
        self,
        root: str | Path,
        fold: int | str = 0,
        *,
        batch_size: int | None = None,
        patch_size: int | tuple[int, ...] | None = None,
        augment: Choice = "default",
        seed: int = 0,
        validation_cases: int | None = None,
        **options: Any,
    ) -> None:
        chosen = {"fold": fold, "batch_size": batch_size, "patch_size": patch_size, **options}
        chosen["root"] = str(Path(root).expanduser().absolute())
        if isinstance(chosen.get("split"), Path):
            chosen["split"] = str(chosen["split"])
        spec = DataSpec.parse(read_config("config")["data"] | chosen | {"name": self.reader})
        spec.refuse_idle_context([f"data.{key}" for key in chosen])
        super().__init__(open_dataset(spec), augment, seed, validation_cases)
        plain = spec.model_dump(mode="json", include=set(chosen))
        plain |= {"augment": augment if isinstance(augment, str) else dict(augment), "seed": seed}
        self.save_hyperparameters(plain | {"validation_cases": validation_cases}, logger=False)


class ACDCDataModule(_NamedDataModule):
    __doc__ = f"ACDC's cardiac MRI, official or as HDF5.\n{_NamedDataModule.__doc__}"
    reader = "acdc"


class SynapseDataModule(_NamedDataModule):
    __doc__ = f"Synapse's abdominal CT, raw or preprocessed.\n{_NamedDataModule.__doc__}"
    reader = "synapse"


class FolderDataModule(_NamedDataModule):
    __doc__ = f"Your own images and labels, or an nnU-Net dataset.\n{_NamedDataModule.__doc__}"
    reader = "folder"
