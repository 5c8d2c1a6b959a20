"""What all specs share: they are frozen, forbid unknown keys and fail with a short message."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from segexp.errors import UserError, unknown_name
from segexp.plugins import is_plugin

AxisValue = bool | int | float | str | None
Share = Annotated[float, Field(ge=0, le=1)]
# Hydra reads `study=2024` as a number.
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]


class Spec(BaseModel):
    """A field's docstring is its line in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[Any, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(_explain(error)) from None

    def changed(self) -> set[str]:
        """The fields that are not at their defaults."""
        fields = type(self).model_fields
        return {name for name, field in fields.items() if getattr(self, name) != field.default}


class Part(Spec):
    """One choice in a group, such as `skip` or `loss`."""

    name: str
    """A built-in's name, or `package.module:Class` for your own."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own class."""


def built_in_or_plugin(group: str, *built_ins: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in built_ins and not is_plugin(name):
            raise ValueError(f"{unknown_name(group, name, built_ins)} Or give module:Class.")
        return name

    return AfterValidator(check)


def instead_of_target(group: str, target: object) -> str:
    name = ":".join(str(target).rsplit(".", 1))
    key = "model.architecture" if group == "model" else f"{group}.name"
    return (
        f"segexp does not use _target_. Write {key}={name}, and give its arguments as "
        f"{group}.options.NAME=VALUE."
    )


def _explain(error: ValidationError) -> str:
    lines: dict[str, str] = {}
    for problem in error.errors():
        # Pydantic appends the union member that it tried, such as `constrained-int`.
        parts = [p for p in problem["loc"] if isinstance(p, str) and p.isidentifier()]
        key = ".".join(p for p in parts if p not in ("int", "float", "str", "bool"))
        if problem["type"] == "value_error":
            line = problem["msg"].removeprefix("Value error, ")
        elif parts[-1:] == ["_target_"]:
            line = instead_of_target(parts[0], problem["input"])
        elif problem["type"] == "extra_forbidden":
            line = f"Unknown option '{key}'. --help lists the options."
        elif problem["type"] == "missing":
            line = f"'{key}' is required."
        else:
            line = f"{key}={problem['input']!r}: {problem['msg'].lower()}."
        lines.setdefault(key, line)
    # The arguments beside a `_target_` are unknown too, and its line says where they go.
    targets = [line for key, line in lines.items() if key.endswith("_target_")]
    return "\n".join(targets or lines.values())
