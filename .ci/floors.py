"""Print each dependency pinned to its lowest allowed version, as a requirements file."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    print(re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", requirement))
