"""What a run is: a hash of all that decides its weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.files import PACKAGE, digest, source_digest
from segexp.plugins import plugin_source
from segexp.records.folders import RunFolder, folder_name
from segexp.runs.pretrained import content_digest
from segexp.specs.network import NetworkSpec, Part
from segexp.specs.train import JobSpec

if TYPE_CHECKING:
    from segexp.runs.job import Job
    from segexp.runs.pretraining import PretrainingJob

_WEIGHT_DECIDING_CODE = ("data", "models", "training", "volumes", "seeds.py")

_RECIPE_KEY_LENGTH, _CODE_KEY_LENGTH = 8, 4


def network_recipe(job: "Job") -> dict[str, Any]:
    """What decides the network and its first weights."""
    recipe = job.spec.model_dump(include={*NetworkSpec.model_fields, "seed"})
    if job.pretrained:
        recipe["init"]["weights"] = content_digest(job.pretrained)
    return recipe


def training_recipe(job: "Job") -> dict[str, Any]:
    """What else decides the final weights."""
    spec, dataset = job.spec, job.dataset
    return {
        **spec.model_dump(include={"optim", "loss", "augment"}),
        "trainer": spec.trainer.model_dump(include={"precision", "stop_collapsed"}),
        "steps": job.steps,
        "plan": dataset.plan.model_dump_json(),
        "batch": [dataset.batch_size, spec.data.foreground_share],
        "data": [dataset.content_digest("train"), dataset.content_digest("val")],
    }


def segmentation_folder(job: "Job") -> RunFolder:
    name = f"fold{job.spec.data.fold}-seed{job.spec.seed}"
    recipe = [network_recipe(job), training_recipe(job)]
    return keyed_folder(job.spec, job.study, job.variant, name, recipe, job.spec.data.name)


def classification_folder(job: "PretrainingJob") -> RunFolder:
    spec = job.spec
    deciding = {"model", "stem", "downsampling", "skip", "init", "optim", "label_smoothing"}
    recipe = {
        **spec.model_dump(include={*deciding, "seed"}),
        "trainer": spec.trainer.model_dump(include={"precision", "stop_collapsed"}),
        "kept": list(job.kept_files),
        "batch": [spec.data.batch_size, job.size, spec.data.smallest_crop],
        "data": [job.photos.train.digest, job.photos.val.digest],
    }
    return keyed_folder(spec, job.study, job.variant, f"seed{spec.seed}", recipe)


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
