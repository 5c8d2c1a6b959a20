"""A network by Hidy's attributes. The defaults are a plain U-Net; `conf/` holds the recipes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from segexp.plugins import is_plugin
from segexp.specs.base import Part, Spec, built_in_or_plugin

_ARCHITECTURES = ("unet", "dynunet", "segresnet", "swin_unetr")
_UNET_PARTS = ("block", "downsampling", "upsampling", "skip", "lateral", "stem")
_TAKEN_BY = {
    "pretrained": {"weights", "decoder", "freeze", "encoder_lr_scale"},
    "finetune": {"weights", "lr_scale"},
}
MAX_WIDTH = 8
MAX_CHANNELS = 4096
_CHANNEL_STEPS = {"segresnet": 8, "swin_unetr": 12}

InitScheme = Literal[
    "he_fan_out", "he_fan_in", "he_uniform", "glorot", "orthogonal", "torch_default", "own"
]
Norm = Literal["batch", "instance", "group", "none"]
Activation = Literal["relu", "leaky_relu", "gelu", "silu"]


class SkipSpec(Part):
    decoder: Literal["below", "both"] = "below"
    """What a decoder block's skip carries: the signal from below, or that and the lateral one."""
    layer_scale: PositiveFloat | None = None
    """Starting value of a learned per-channel scale on each block's own branch."""
    stochastic_depth: float = Field(0.0, ge=0, lt=1)
    """Chance of dropping a block's own branch for a sample."""


class InitSpec(Spec):
    name: InitScheme | Literal["pretrained", "finetune"] = "he_fan_out"
    heads: Literal["prior", "scheme"] = "scheme"
    """`prior` starts every variant at the classes' shares; `scheme` draws heads like the rest."""
    weights: str | None = None
    """A run; an exported .ckpt; for `init=pretrained` also an encoder file, or `hub`."""
    lr_scale: PositiveFloat = 0.1
    """For `init=finetune`: the learning rate as a multiple of optim.lr."""
    decoder: InitScheme = "he_fan_out"
    """For `init=pretrained`: the scheme for all that is not pretrained."""
    freeze: bool = False
    """For `init=pretrained`: keep the encoder fixed."""
    encoder_lr_scale: PositiveFloat = 1.0
    """For `init=pretrained`: the encoder's learning rate as a multiple of the rest's."""

    @property
    def scheme(self) -> InitScheme:
        return self.decoder if self.name == "pretrained" or self.name == "finetune" else self.name

    @model_validator(mode="after")
    def _options_have_their_scheme(self) -> Self:
        taken = _TAKEN_BY.get(self.name, set())
        if taken and self.weights is None:
            raise ValueError(f"init={self.name} needs init.weights=RUN.")
        if self.freeze and self.encoder_lr_scale != 1:
            raise ValueError("init.encoder_lr_scale has no effect with init.freeze=true.")
        if idle := sorted(self.changed() - {"name", "heads"} - taken):
            takers = " or ".join(f"init={k}" for k, keys in _TAKEN_BY.items() if idle[0] in keys)
            raise ValueError(f"init.{idle[0]} has no effect without {takers}.")
        return self


class ModelSpec(Spec):
    architecture: Annotated[str, built_in_or_plugin("architecture", *_ARCHITECTURES)] = "unet"
    """unet, dynunet, segresnet, swin_unetr, or any network as `package.module:Class`."""
    options: dict[str, Any] = {}
    """Keyword arguments for such a network."""
    encoder: str | None = None
    """A timm feature encoder to use in place of the U-Net's own."""
    depth: int = Field(5, ge=1, le=10)
    """Resolution levels, the bottom one included."""
    width: PositiveInt = 1
    """Basic blocks per level."""
    channels: PositiveInt | tuple[PositiveInt, ...] = 32
    """The first level's channels, which double at each level; or a list, one per level."""
    max_channels: PositiveInt | None = None
    """A cap on that doubling."""
    decoder: Literal["mirrored", "slim"] = "mirrored"
    """Each decoder level has the encoder's channels there, or those of the first level."""
    convs: int = Field(2, ge=1, le=8)
    """Convolutions per block."""
    flat_levels: NonNegativeInt = 0
    """In 3D, this many of the finest levels keep their kernels in the plane, which is cheaper."""
    norm: Norm = "batch"
    """batch, instance, group or none."""
    activation: Activation = "relu"
    """relu, leaky_relu, gelu or silu."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Channel dropout after each block."""
    output: Literal["softmax", "sigmoid"] = "softmax"
    """`sigmoid` has no background output, so one class takes one channel."""
    deep_supervision: NonNegativeInt = 0
    """Up to this many coarser levels also get a loss."""
    uniform_layers: NonNegativeInt = 0
    """How many of the first 3x3 convolutions are fixed uniform filters."""
    uniform_weight: Literal["literal", "fan_in"] = "fan_in"
    """Each cell of such a filter: 1/9 as in Charmchi's thesis, or 1/(9 x input channels)."""

    @property
    def is_foreign(self) -> bool:
        return is_plugin(self.architecture)

    @property
    def level_channels(self) -> tuple[int, ...]:
        return self.channels_of(self.depth)

    def decoder_channels(self, levels: int) -> tuple[int, ...]:
        mirrored = self.channels_of(levels)
        return mirrored[:1] * levels if self.decoder == "slim" else mirrored

    def channels_of(self, levels: int) -> tuple[int, ...]:
        if isinstance(self.channels, tuple):
            return self.channels[:levels]
        doubled = (self.channels * 2**level for level in range(levels))
        return tuple(min(count, self.max_channels or count) for count in doubled)

    @model_validator(mode="after")
    def _shape_is_consistent(self) -> Self:
        if self.options and not self.is_foreign:
            raise ValueError("model.options has no effect without model.architecture=module:Class.")
        if self.width > MAX_WIDTH:
            raise ValueError(
                f"model.width is the number of blocks per level (at most {MAX_WIDTH}). "
                f"For {self.width} channels, use model.channels={self.width}."
            )
        if isinstance(self.channels, tuple):
            if len(self.channels) != self.depth:
                raise ValueError(
                    f"model.channels lists {len(self.channels)} levels, but model.depth is "
                    f"{self.depth}. Give one entry per level, or a single number."
                )
        elif self.max_channels and self.max_channels < self.channels:
            raise ValueError(
                f"model.channels={self.channels} is above model.max_channels={self.max_channels}. "
                "Raise the cap, or remove it with model.max_channels=null."
            )
        if self.architecture == "dynunet" and self.depth < 3:
            raise ValueError("dynunet needs a model.depth of at least 3.")
        step = _CHANNEL_STEPS.get(self.architecture)
        if step and (isinstance(self.channels, tuple) or self.channels % step):
            raise ValueError(
                f"{self.architecture} needs model.channels to be a multiple of {step}."
            )
        if max(self.level_channels) > MAX_CHANNELS:
            raise ValueError(
                f"The widest level would have {max(self.level_channels)} channels; the limit is "
                f"{MAX_CHANNELS}. Set model.max_channels."
            )
        return self


class NetworkSpec(Spec):
    model: ModelSpec = ModelSpec()
    block: Part = Part(name="plain")
    downsampling: Part = Part(name="maxpool")
    upsampling: Part = Part(name="transposed")
    skip: SkipSpec = SkipSpec(name="none")
    lateral: Part = Part(name="concat")
    stem: Part = Part(name="none")
    init: InitSpec = InitSpec()

    @staticmethod
    def from_keywords(choices: dict[str, Any]) -> NetworkSpec:
        """Groups take a name or a dict; any other keyword is one of the model's values."""
        groups = {
            key: {"name": value} if isinstance(value, str) else value
            for key, value in choices.items()
            if key in NetworkSpec.model_fields
        }
        model = {key: value for key, value in choices.items() if key not in groups}
        return NetworkSpec.parse({"model": model, **groups})

    def encoder_choices(self) -> dict[str, Any]:
        """What decides the function that an encoder's weights compute, by command-line key."""
        model = self.model
        if model.encoder:  # a tag after the dot names hub weights, not layers
            return {"model.encoder": model.encoder.removeprefix("timm/").partition(".")[0]}
        values = ("encoder", "depth", "width", "convs", "norm", "activation", "uniform_layers")
        choices = {f"model.{name}": getattr(model, name) for name in (*values, "uniform_weight")}
        choices["model.channels"] = list(model.level_channels)
        for group in ("stem", "block", "downsampling", "skip"):
            part = getattr(self, group)
            choices |= {group: part.name, f"{group}.options": part.options}
        return choices

    def unused_options(self) -> list[str]:
        """What the recipe says about the U-Net, where the network is a foreign one."""
        if not self.model.is_foreign:
            return []
        honoured = {"model", "init", "model.architecture", "model.options", "skip.name"}
        chosen = self._choices() - honoured - (type(self).model_fields.keys() - set(_UNET_PARTS))
        return sorted(chosen | ({"init.heads"} & {f"init.{name}" for name in self.init.changed()}))

    @property
    def has_plugins(self) -> bool:
        """Whether others' code is part of the network."""
        parts = (getattr(self, group).name for group in _UNET_PARTS)
        return self.model.is_foreign or any(map(is_plugin, parts))

    @model_validator(mode="after")
    def _weights_have_an_encoder_to_fit(self) -> Self:
        if self.init.name == "pretrained" and self.model.architecture != "unet":
            raise ValueError(f"init=pretrained fits U-Net encoders, not {self.model.architecture}.")
        if self.init.weights == "hub" and not self.model.encoder:
            raise ValueError("init.weights=hub needs a timm encoder, as in model=resnet50_unet.")
        return self

    @model_validator(mode="after")
    def _every_choice_has_an_effect(self) -> Self:
        if self.model.is_foreign:  # the recipe's own choices are there; see `unused_options`
            return self
        fix = "Leave it out"
        if self.model.encoder or self.model.architecture != "unet":  # the default preset sets it
            preset = "resnet50_unet" if self.model.encoder else self.model.architecture
            fix += f", and start from model={preset}"
        for choices, reason in self._idle_choices():
            if chosen := sorted(choices & self._choices()):
                raise ValueError(f"'{chosen[0]}' has no effect here: {reason}. {fix}.")
        return self

    def _choices(self) -> set[str]:
        return (
            self.changed()
            | {f"model.{name}" for name in self.model.changed()}
            | {f"skip.{name}" for name in self.skip.changed()}
        )

    def _idle_choices(self) -> list[tuple[set[str], str]]:
        model, idle = self.model, []
        if model.architecture != "unet":
            honoured = {"architecture", "channels"}
            if model.architecture == "dynunet":
                honoured |= {"depth", "max_channels"}
            rest = {f"model.{name}" for name in set(ModelSpec.model_fields) - honoured}
            idle.append(
                (rest | set(_UNET_PARTS), f"{model.architecture} is a fixed reference network")
            )
        if model.encoder:
            own = {
                "downsampling",
                "stem",
                "model.depth",
                "model.uniform_layers",
                "model.flat_levels",
            }
            idle.append((own, f"{model.encoder} brings its own encoder"))
        if model.depth == 1:
            between = {"downsampling", "upsampling", "lateral", "skip.decoder"}
            idle.append((between, "a network of one level has no decoder"))
        if self.skip.name == "none":
            on_skips = {"skip.decoder", "skip.layer_scale", "skip.stochastic_depth"}
            idle.append((on_skips, "skip=none"))
        if self.lateral.name == "none":
            idle.append(({"skip.decoder"}, "lateral=none"))
        if not model.uniform_layers:
            idle.append(({"model.uniform_weight"}, "model.uniform_layers is 0"))
        return idle
