"""What a run is: a hash of all that decides its weights."""

from pathlib import Path

from segexp.files import PACKAGE, digest, source_digest
from segexp.plugins import plugin_source
from segexp.records.folders import RunFolder, folder_name
from segexp.specs.network import Part
from segexp.specs.train import JobSpec

_WEIGHT_DECIDING_CODE = ("data", "models", "training", "volumes", "seeds.py")

_RECIPE_KEY_LENGTH, _CODE_KEY_LENGTH = 8, 4


def part_names(spec: JobSpec) -> list[str]:
    return [part.name for _, part in spec if isinstance(part, Part)]


def keyed_folder(
    spec: JobSpec, study: str, variant: str, name: str, recipe: object, *plugins: str
) -> RunFolder:
    """The key is a hash of the recipe, then a shorter one of the code that carries it out."""
    sources = [PACKAGE / name for name in _WEIGHT_DECIDING_CODE]
    sources += [source for name in (*part_names(spec), *plugins) for source in plugin_source(name)]
    parent = Path(spec.output_dir).expanduser() / folder_name(study) / folder_name(variant)
    stem = f"{name}-{digest(recipe)[:_RECIPE_KEY_LENGTH]}"
    exact = parent / f"{stem}{source_digest(*sources)[:_CODE_KEY_LENGTH]}"
    if spec.reuse_across_code and not RunFolder(exact).summary.exists():
        earlier = [RunFolder(path) for path in parent.glob(f"{stem}*")]
        if earlier:
            return max(earlier, key=lambda run: (run.summary.exists(), run.path.stat().st_mtime))
    return RunFolder(exact)
