"""Everything that describes one training run."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from segexp.errors import UserError
from segexp.plugins import is_plugin
from segexp.specs.augment import AugmentSpec
from segexp.specs.base import AxisValue, Part, Share, Spec, Text, built_in_or_plugin
from segexp.specs.data import DataSpec
from segexp.specs.logger import LoggerSpec
from segexp.specs.network import NetworkSpec

ScoringProtocol = Literal[
    "pooled", "slicewise", "transunet", "grid", "unfiltered", "largest", "largest_slicewise"
]
_LOSSES = ("dice_ce", "dice", "hidy_dice", "hidy_dice_batch", "ce", "focal")


class LossSpec(Part):
    name: Annotated[str, built_in_or_plugin("loss", *_LOSSES)] = "dice_ce"


class CallbackSpec(Part):
    name: Annotated[str, built_in_or_plugin("callbacks", "none", "ema")] = "none"


class OptimSpec(Part):
    name: Annotated[str, built_in_or_plugin("optim", "sgd", "adam", "adamw", "muon")] = "adamw"
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Coupled for sgd and adam; for the others decoupled, and on kernels only."""
    momentum: float | None = Field(None, ge=0, lt=1)
    """Momentum, or Adam's first beta; by default 0.85 for Muon's kernels, and otherwise 0.9."""
    schedule: Literal["constant", "poly", "cosine", "linear"] = "constant"
    """constant, poly, cosine or linear."""
    warmup: Share = 0.0
    """The share of steps over which the rate rises from zero."""
    hold: Share = 0.0
    """The share of steps before the rate starts to fall."""

    @model_validator(mode="after")
    def _momentum_has_an_effect(self) -> Self:
        if is_plugin(self.name) and self.momentum is not None:
            raise ValueError(f"optim.momentum has no effect on {self.name}. Use optim.options.")
        return self


class TrainerSpec(Spec):
    max_steps: PositiveInt | None = None
    """Steps to train for. Wins over `max_epochs`; by default the dataset's own budget."""
    max_pflop: PositiveFloat | None = None
    """A budget of arithmetic instead: as many steps as fit in this many PFLOP."""
    max_epochs: PositiveInt | None = None
    """Passes over the training slices."""
    accumulate_grad_batches: int = Field(1, ge=1, le=1024)
    """Batches whose gradients make one step."""
    gradient_clip_val: PositiveFloat | None = None
    """The largest norm of a step's gradients."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """auto, cpu or gpu."""
    strategy: Literal["single", "ddp"] = "single"
    devices: PositiveInt = 1
    """Devices per run and node; more than one needs `trainer=ddp`."""
    num_nodes: PositiveInt = 1
    """Nodes per run, on a cluster."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it."""
    cuda_graphs: bool = True
    """Replay each step as one CUDA graph, on a single GPU."""
    validations: int = Field(4, ge=0, le=1000)
    """Validation points on the learning curve."""
    validation_cases: PositiveInt = 6
    """Cases scored at each of them. The final score uses all."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """Time between checkpoints."""
    stop_collapsed: bool = True
    """End a run early once its output is constant and its loss has stopped falling."""
    record_gradients: bool = False
    """Record gradient flow per layer during training, in gradients.csv and W&B."""

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def graphed(self) -> bool:
        """Whether steps are captured, where the device is a GPU."""
        return self.cuda_graphs and self.world_size == 1

    def require_even_shares(self, batch_size: int) -> None:
        if batch_size % self.world_size:
            raise UserError(
                f"A batch of {batch_size} does not divide among {self.world_size} devices. "
                "Change data.batch_size."
            )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.world_size > 1 and self.strategy != "ddp":
            raise ValueError("Several devices for one run need trainer=ddp.")
        if self.max_pflop and self.max_steps:
            raise ValueError("Give trainer.max_pflop or trainer.max_steps, and null for the other.")
        return self


class ScoringSpec(Spec):
    largest_component: bool | None = None
    """true keeps one 3D component, false all; by default strays go if training labels allow."""
    flips: bool = False
    """Average the predictions for mirrored inputs."""
    protocols: tuple[ScoringProtocol, ...] = ()
    """Also score as pooled, slicewise, transunet, grid, unfiltered, largest, largest_slicewise."""


class JobSpec(NetworkSpec):
    """What segmentation and pretraining have in common."""

    optim: OptimSpec = OptimSpec()
    callbacks: CallbackSpec = CallbackSpec()
    trainer: TrainerSpec = TrainerSpec()
    logger: LoggerSpec = LoggerSpec()
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides initial weights, batch order and augmentation, but never the split."""
    study: Text | None = None
    """The folder that groups runs; by default named after the data and the sweep."""
    variant: Text | None = None
    """This run's name within the study; by default its choices on the command line."""
    output_dir: Text = "outputs"
    """Where studies are written."""
    reuse_across_code: bool = False
    """Accept a run folder that differs only in the source code that made it."""

    @model_validator(mode="after")
    def _options_have_a_taker(self) -> Self:
        for group, part in self:
            idle = isinstance(part, Part) and part.options and not is_plugin(part.name)
            if idle and part.name != "ema":
                raise ValueError(f"{group}.options has no effect without {group}=module:Class.")
        return self


class TrainSpec(JobSpec):
    data: DataSpec = DataSpec()
    augment: AugmentSpec = AugmentSpec()
    loss: LossSpec = LossSpec()
    scoring: ScoringSpec = ScoringSpec()
    test: bool = False
    """Also score the test split."""
    axes: dict[str, AxisValue] = {}
