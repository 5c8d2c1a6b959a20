"""The LightningModule that trains any network to segment."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
import xxhash
from torch import Tensor, nn

from segexp.data.labels import IGNORED, annotated_part
from segexp.data.modules.segmentation import CaseSource
from segexp.errors import UserError
from segexp.evaluation.scorecard import Scorecard
from segexp.evaluation.scoring import read_scan
from segexp.hardware import Hardware
from segexp.inference.segmenter import Member, Segmenter
from segexp.metrics.cases import score_classes
from segexp.metrics.summary import summarize
from segexp.models.build import describe_network, rebuild_network
from segexp.models.foreign import Foreign
from segexp.models.network import Network
from segexp.models.unet import UNet
from segexp.specs.data import Plan
from segexp.specs.presets import Choice, choose
from segexp.specs.train import LossSpec, OptimSpec, ScoringSpec, TrainSpec
from segexp.training.foreign_losses import ForeignLoss
from segexp.training.losses import BatchDice, Loss, build_loss, supervise
from segexp.training.module import Optim, OuterLayers, TaskModule
from segexp.user_code import user_code, warn_if_edited
from segexp.volumes.volume import as_stored

Row = dict[str, Any]


class SegmentationModule(TaskModule):
    """Trains `network`, which takes images to logits with the background as class 0.

    Args:
        network: Any `nn.Module`. It may return a list, whose coarser logits are supervised too.
        loss: A name as on the command line, such as "dice" or "monai.losses:TverskyLoss"; a dict
            with `name` and `options`; or a callable of logits and targets.
        optim: A name as on the command line; a dict of values, such as {"name": "adamw",
            "lr": 1e-3}; or a callable that takes the parameters and gives an optimiser.
        largest_component: True keeps one component and False all; by default the plan's rule
            applies.
        ignore_index: In your own loader's labels, the value that marks unannotated pixels.

    A batch is a dict with `image` and `label`, or that pair. Labels are class indices, with or
    without a channel axis, or one-hot. Logs `train/loss`, `val/mean_dice` and
    `val/dice/CLASS`, and likewise for `test`. Each case of segexp's DataModules is scored in 3D
    on its untouched labels; with other loaders, each sample counts as a case.
    """

    adapter: Network

    def __init__(
        self,
        network: nn.Module | Mapping[str, Any] | None,
        loss: Choice | LossSpec | Loss = "dice_ce",
        optim: Optim = "muon",
        largest_component: bool | None = None,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(optim)
        if network is None or loss is None or optim is None:
            missing = "network" if network is None else "loss" if loss is None else "optim"
            raise UserError(f"A checkpoint holds no code. Pass your own object as {missing}=.")
        self.network = rebuild_network(network) if isinstance(network, Mapping) else network
        # Not a submodule, so that the checkpoint names the weights as `network` does.
        vars(self)["adapter"] = (
            self.network if isinstance(self.network, Network) else Foreign(self.network)
        )
        chosen = None if callable(loss) else choose(LossSpec, "loss", loss)
        self.loss = ForeignLoss(loss) if callable(loss) else build_loss(chosen or LossSpec())
        self.scoring = ScoringSpec(largest_component=largest_component)
        self.ignore_index = ignore_index
        self.plan: Plan | None = None
        self._rows: dict[str, list[Row]] = {}
        self._all_constant = True
        # Plain values only, so that the checkpoint loads without unpickling.
        plain = {
            "network": describe_network(self.network),
            "loss": chosen and chosen.model_dump(mode="json"),
            "optim": self.optim.model_dump() if isinstance(self.optim, OptimSpec) else None,
            "largest_component": largest_component,
            "ignore_index": ignore_index,
        }
        self.save_hyperparameters(plain, logger=False)
        own_class = f"{type(self.network).__module__}:{type(self.network).__name__}"
        self._user_code = user_code([plain, *[own_class] * (not plain["network"])])

    def forward(self, images: Tensor) -> Tensor:
        return self._outputs(images)[0]

    def setup(self, stage: str) -> None:
        if isinstance(plan := getattr(self.trainer.datamodule, "plan", None), Plan):  # type: ignore[attr-defined]
            self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Prepare for the data that this plan describes."""
        self.plan = plan
        self.adapter.fit_to(plan)
        self.adapter.place(self.device)
        if isinstance(self.loss, BatchDice):
            self.loss.regions = plan.region_indices
        elif isinstance(self.loss, ForeignLoss):
            self.loss.find_form(len(plan.classes) + 1, axes=plan.spatial_dims)

    def batch_loss(self, batch: Any) -> Tensor:
        images, labels = _images_and_labels(batch)
        outputs = self._outputs(images)
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            if isinstance(batch, Mapping) and "target" in batch:
                masked = self.plan is None or self.plan.ignore_label is not None
                return supervise(self.loss, outputs, batch["target"], masked=masked)
            targets = _targets(labels, outputs[0], self.ignore_index)
            return supervise(self.loss, outputs, targets, masked=True)

    def outer_layers(self) -> OuterLayers:
        return self.adapter.input_layers(), self.adapter.logit_layers()

    def lr_scales(self) -> Mapping[nn.Module, float]:
        if not isinstance(self.network, UNet):
            return {}
        return {self.network.encoder: self.network.spec.init.encoder_lr_scale}

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        if isinstance(batch, Mapping) and isinstance(batch.get("source"), CaseSource):
            self._score_case(batch["source"])
        else:
            self._score_samples(*_images_and_labels(batch))

    def test_step(self, batch: Any, batch_idx: int = 0) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor | np.ndarray:
        """A case's label map as `predict` would write it, or other batches' class indices."""
        if isinstance(batch, Mapping) and isinstance(source := batch.get("source"), CaseSource):
            segmenter = self._segmenter(source.dataset.plan)
            image = read_scan(source.dataset, source.case, segmenter.plan).image
            return as_stored(segmenter.label_ids(segmenter.predict_volume(image)[None]), image)
        images = batch["image"] if isinstance(batch, Mapping) else batch
        return self(images if isinstance(images, Tensor) else images[0]).argmax(1)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what `load_run` needs, where the DataModule knows it."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["segexp"].setdefault("user_code", self._user_code)
        data = getattr(self._trainer, "datamodule", None)  # a spawning process has no Trainer
        if describe := getattr(data, "describe", None):
            described = describe()
            described["config"]["scoring"] = self.scoring.model_dump(mode="json")
            checkpoint["segexp"] = described | checkpoint["segexp"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        warn_if_edited(checkpoint.get("segexp", {}).get("user_code", {}), "this checkpoint")

    def _outputs(self, images: Tensor) -> list[Tensor]:
        return self.adapter.outputs(images.as_subclass(Tensor))  # MONAI's tensors are slower

    def _segmenter(self, plan: Plan) -> Segmenter:
        self.adapter.fit_to(plan)
        hardware = Hardware(self.device, bf16=torch.is_autocast_enabled(self.device.type))
        return Segmenter([Member(self.adapter, plan, TrainSpec())], hardware, self.scoring)

    def _score_case(self, source: CaseSource) -> None:
        plan = source.dataset.plan
        scan, card = read_scan(source.dataset, source.case, plan), Scorecard.of(plan, "val")
        card.add(source.case, self._segmenter(plan).predict_volume(scan.image), scan.truth, None)
        self._all_constant &= card.constant
        self._rows[source.case.name] = card.rows if source.held_out else []

    def _score_samples(self, images: Tensor, labels: Tensor) -> None:
        logits = self(images)
        classes = {index: str(index) for index in range(1, logits.shape[1])}
        indices = _indices(labels, logits, self.ignore_index)
        for image, *pair in zip(images, logits.argmax(1), indices, strict=True):
            pred, truth = annotated_part(*(one.byte().cpu().numpy() for one in pair))
            self._all_constant &= bool(pred.min() == pred.max())
            # Ranks are given some samples twice, to even out their shares.
            name = xxhash.xxh3_64_hexdigest(image.float().cpu().numpy().tobytes() + truth.tobytes())
            self._rows[name] = score_classes(pred, truth, None, classes)

    def _log_scores(self, split: str) -> None:
        shares = [(self._rows, self._all_constant)] * self.trainer.world_size
        if self.trainer.world_size > 1:
            distributed.all_gather_object(shares, shares[0])
        self._rows, self._all_constant = {}, True
        cases = {name: rows for share, _ in shares for name, rows in share.items()}
        values = {"constant": float(all(constant for _, constant in shares))}
        if rows := [row for name in sorted(cases) for row in cases[name]]:
            scores = summarize(rows)
            values["mean_dice"] = _number(scores.mean_dice)
            values |= {f"dice/{k}": _number(v["dice"]) for k, v in scores.per_class.items()}
        for name, value in values.items():
            self.log(f"{split}/{name}", value, prog_bar=name == "mean_dice", sync_dist=True)


def _images_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    if isinstance(batch, Mapping) and {"image", "label"} <= batch.keys():
        return batch["image"], batch["label"]
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch[0], batch[1]
    raise UserError("A batch must be a dict with `image` and `label`, or a pair of them.")


def _indices(labels: Tensor, logits: Tensor, ignore_index: int) -> Tensor:
    """Labels in any of their forms as class indices, without a channel axis."""
    labels, classes = labels.as_subclass(Tensor), logits.shape[1]
    if _is_one_hot(labels, logits):
        return labels.argmax(1)
    if labels.numel() * classes != logits.numel():
        raise UserError(
            f"Labels of {list(labels.shape)} do not fit logits of {list(logits.shape)}."
        )
    labels = labels.reshape(logits[:, 0].shape).float()
    indices = labels.long()
    unfit = (indices != labels) | (indices < 0) | (indices >= classes)
    unfit &= labels != ignore_index
    if len(wrong := labels[unfit]):
        raise UserError(
            f"A label is {float(wrong[0]):g}, but the network has {classes} outputs. Labels count "
            "from 0, the background, and each needs an output."
        )
    return indices.masked_fill(labels == ignore_index, IGNORED)


def _is_one_hot(labels: Tensor, logits: Tensor) -> bool:
    if logits.shape[1] == 1:
        raise UserError("The network needs an output for the background too: give it two.")
    return labels.shape == logits.shape


def _targets(labels: Tensor, logits: Tensor, ignore_index: int) -> Tensor:
    if _is_one_hot(labels, logits):
        return labels.as_subclass(Tensor).float()
    indices = _indices(labels, logits, ignore_index)
    return torch.stack([indices == index for index in range(logits.shape[1])], dim=1).float()


def _number(score: float | None) -> float:
    return math.nan if score is None else score
