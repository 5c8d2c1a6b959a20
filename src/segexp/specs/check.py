"""The options of `check`."""

from pydantic import Field

from segexp.specs.base import Spec, Text
from segexp.specs.data import DataSpec


class CheckSpec(Spec):
    output: Text | None = None
    """The folder to write; by default outputs/check-NAME, after the dataset."""
    overwrite: bool = False
    """Replace files in output that segexp did not write, or that changed since."""
    tiles: int = Field(30, ge=0, le=600)
    """Slices on the contact sheet, which shows patient images; 0 draws none."""
    data: DataSpec = DataSpec()
