"""The options of `status` and `clean`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from segexp.specs.base import Spec, Text

_Folder = Annotated[Text, Field(min_length=1)]  # an unset shell variable must not mean "here"


class StatusSpec(Spec):
    output_dir: _Folder = "outputs"
    """The folder that holds the studies."""
    study: _Folder | None = None
    """One study: its folder, or its name in output_dir."""


class CleanSpec(StatusSpec):
    only: Literal["runs", "cache"] | None = None
    """runs or cache; by default both, and with study= its runs."""
    unused_days: NonNegativeFloat = 0
    """Leave what was written or used within so many days."""
    remove: bool = False
    """Remove what is listed. Without this, nothing is changed."""

    @model_validator(mode="after")
    def _cache_is_shared(self) -> Self:
        if self.study and self.only == "cache":
            raise ValueError("All studies share the cache, so leave out study= with only=cache.")
        return self
