"""Augmented training patches, and whole cases to validate and test on."""

from collections.abc import Generator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, ResidentWindows, Slices, StreamedWindows
from segexp.data.cache import cached_cases
from segexp.data.dataset import Dataset, open_dataset
from segexp.data.grid import as_input, neighbours
from segexp.data.labels import IGNORED
from segexp.data.modules.steps import build_step
from segexp.data.modules.stream import StreamDataModule
from segexp.data.readers.base import Case
from segexp.files import digest
from segexp.graphs import GraphedStep
from segexp.seeds import derive_seed
from segexp.specs.augment import AugmentSpec
from segexp.specs.data import DataSpec
from segexp.specs.presets import Choice, choose, read_config

_RESIDENT_SHARE = 0.25  # of the GPU's free memory
_SIZE_STEP = 32  # whole slices are padded to multiples of this, which most networks take


class CaseSource:
    """Where a validation batch came from, so that it can be scored on its untouched labels."""

    def __init__(self, dataset: Dataset, case: Case, held_out: bool) -> None:
        self.dataset, self.case, self.held_out = dataset, case, held_out


class SegmentationDataModule(StreamDataModule):
    """A batch is a dict with `image` (batch, channels, rows, columns) and `label`, class indices
    (batch, 1, rows, columns) in which 255 is ignored.

    A training batch also has `target`, each class's probability. Any other batch is all slices
    of one case, whose name is `case`.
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
        super().__init__(dataset.slice_count("train"), dataset.batch_size)
        self.dataset, self.plan, self.seed = dataset, dataset.plan, seed
        self.augment = choose(AugmentSpec, "augment", augment)
        self.validation_cases, self.cuda_graphs = validation_cases, cuda_graphs
        self.in_channels, self.num_classes = self.plan.in_channels, len(self.plan.classes) + 1
        self.class_names = ["background", *self.plan.class_names]

    def batches_from(self, position: int) -> Generator[dict[str, Tensor], None, None]:
        """The host picks the patches and draws a few numbers, and the device makes the batch."""
        dataset, device, share = self.dataset, self.device, self.share
        slices = Slices(cached_cases(dataset, dataset.cases("train")))
        near = dataset.spec.foreground_share
        sampler = PatchSampler(slices, self.plan, self.batch_size, near, self.seed)
        augmenter = Augmenter(self.augment, self.plan, device)
        windows = _windows(slices, augmenter.window_size, device)
        users_step, on_gpu = build_step(self.augment), device.type == "cuda"

        def materialise(places: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
            places, draws = (part.to(device, non_blocking=True) for part in (places, draws))
            return augmenter(windows.on_device(places), draws)

        make = GraphedStep(materialise, device) if on_gpu and self.cuda_graphs else materialise
        for step in count(position):
            places = sampler.places(step)
            draws = augmenter.draw(self.seed, step, len(places))
            parts = (windows.on_host(places[share]), draws[share])
            images, targets = make(*(part.pin_memory() if on_gpu else part for part in parts))
            if users_step:
                seed = derive_seed(self.seed, "user's augmentation", f"{step}/{share.start}")
                images, targets = users_step(images, targets, seed)
            yield self._batch(images, targets)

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
        # Copies, because a graph writes over its outputs.
        images = images.clone(memory_format=torch.contiguous_format)
        return {"image": images, "label": labels, "target": targets.clone()}

    def _whole_cases(self, cases: Sequence[Case], held_out: bool = True) -> DataLoader:
        sources: Any = [CaseSource(self.dataset, case, held_out) for case in cases]
        return DataLoader(sources, batch_size=None, collate_fn=_whole_case)


def _whole_case(source: Any) -> dict[str, Any]:
    plan = source.dataset.plan
    (cached,) = cached_cases(source.dataset, [source.case])
    slices = torch.from_numpy(cached.read()).float()
    slices = F.pad(slices, [pad for side in slices.shape[:1:-1] for pad in (0, -side % _SIZE_STEP)])
    stacks = slices[:, :-1][neighbours(np.arange(len(slices)), len(slices), plan.context)]
    images = as_input(stacks.flatten(1, 2), plan).contiguous()
    labels = slices[:, -1:].long()
    return {"image": images, "label": labels, "case": source.case.name, "source": source}


def _windows(
    slices: Slices, size: tuple[int, int], device: torch.device
) -> ResidentWindows | StreamedWindows:
    if device.type == "cuda":
        canvas_bytes = 2 * torch.Size(ResidentWindows.canvas_shape(slices)).numel()
        if canvas_bytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            return ResidentWindows(slices, size, device)
    return StreamedWindows(slices, size)


class _NamedDataModule(SegmentationDataModule):
    """
    Args:
        root: The dataset's folder, as downloaded.
        fold: The fold to validate on, or "all".
        batch_size: Slices per batch, over all devices; by default it suits the patch.
        patch_size: Training patch in pixels; by default it suits the structures.
        augment: "default", "strong", "hidy", "none", or a dict of `augment.*` values.
        seed: Decides the order of patches and their augmentation, but never the split.
        validation_cases: Validate on only this many cases, which is quicker.
        **options: Any other `data.*` option of the command line, such as `context=0`.
    """

    reader: str

    def __init__(
        self,
        root: str | Path,
        fold: int | str = 0,
        *,
        batch_size: int | None = None,
        patch_size: int | tuple[int, int] | None = None,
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
