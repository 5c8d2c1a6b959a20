"""What a run is: all that decides its weights, and all that then decides its scores.

Both go by exclusion. A new setting or module counts until it is listed here.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.files import PACKAGE, digest, file_digest
from segexp.records.folders import RunFolder, folder_name, oldest_first, study_folder
from segexp.records.formats import Fingerprint
from segexp.runs.transfer.weights import content_digest
from segexp.specs.train import JobSpec
from segexp.user_code import code_digest, user_code

if TYPE_CHECKING:
    from segexp.runs.job import Job
    from segexp.runs.transfer.pretraining import PretrainingJob

# Why each of these settings, or groups of them, stays out of the key.
SETTINGS_LEFT_OUT = {
    **dict.fromkeys(("study", "variant", "axes", "output_dir"), "names the run or its place"),
    **dict.fromkeys(("scoring", "test"), "decides the scores, given the weights"),
    **dict.fromkeys(
        (
            *("data.root", "data.images", "data.labels", "data.options", "unlabelled"),
            *("data.split", "data.fold", "init.weights"),
        ),
        "enters by the content that it leads to, so that files can move",
    ),
    **dict.fromkeys(
        ("trainer.accelerator", "trainer.strategy", "trainer.devices", "trainer.num_nodes"),
        "takes the same steps on other devices, so that a run can resume on them",
    ),
    **dict.fromkeys(("trainer.cuda_graphs", "data.workers"), "takes the same steps, faster"),
    **dict.fromkeys(
        ("logger", "trainer.record_gradients", "trainer.checkpoint_seconds"), "only keeps records"
    ),
    "reuse_across_code": "chooses among keys",
}

_SCORING_CODE = ("inference", "evaluation", "metrics", "runs/results.py")
# These choose, watch or describe runs, or use them once they are scored.
_IDLE_CODE = (
    *("cli", "studies", "analysis", "reporting", "statistics", "tracking", "records"),
    *("__init__.py", "__main__.py", "errors.py", "files.py", "typed_files.py", "user_code.py"),
    *("runs/fingerprint.py", "runs/repair.py", "runs/mirroring.py", "runs/leaks.py"),
    *("specs/analyze.py", "specs/check.py", "specs/inference.py", "specs/logger.py"),
    *("specs/naming.py", "specs/report.py", "specs/sweep.py"),
    *("inference/ensemble.py", "inference/export.py", "inference/listing.py"),
    *("inference/prediction.py", "inference/archive.py"),
    *("evaluation/label_maps.py", "evaluation/other_data.py"),
    "evaluation/references.py",
)
_KEY_PART_LENGTH = 8


def deciding_code() -> tuple[list[Path], list[Path]]:
    """The files of segexp that can touch weights, and those that touch only scores."""
    weights: list[Path] = []
    scores: list[Path] = []
    for file in sorted(PACKAGE.rglob("*.py")):
        name = file.relative_to(PACKAGE).as_posix()
        is_verb = file.parent == PACKAGE and b"segexp.cli.verb" in file.read_bytes()
        if not (is_verb or _is_under(name, _IDLE_CODE, "/")):
            (scores if _is_under(name, _SCORING_CODE, "/") else weights).append(file)
    return weights, scores


def _is_under(name: str, parents: Sequence[str], separator: str) -> bool:
    return any(name == parent or name.startswith(parent + separator) for parent in parents)


# Taken at import, so that they describe the code that this process runs, whatever is edited later.
WEIGHTS_CODE, SCORES_CODE = (code_digest(*files) for files in deciding_code())


def weights_settings(spec: JobSpec) -> dict[str, Any]:
    """The settings that are in the key, by their names on the command line."""
    settings = _dotted(spec.model_dump(mode="json"))
    left_out = list(SETTINGS_LEFT_OUT)
    return {key: value for key, value in settings.items() if not _is_under(key, left_out, ".")}


def spec_code(spec: JobSpec) -> dict[str, str]:
    """The user's code that a run uses."""
    names = {"study", "variant", "axes", "output_dir", "logger"}
    return user_code(spec.model_dump(mode="json", exclude=names))


def segmentation_fingerprint(job: Job) -> Fingerprint:
    dataset = job.dataset
    return _fingerprint(
        job.spec,
        steps=job.steps,
        batch_size=dataset.batch_size,
        plan=digest(dataset.plan.recipe()),
        training_data=dataset.content_digest("train"),
        validation_data=dataset.content_digest("val"),  # it steers the collapse stop
        pretrained_weights=content_digest(job.pretrained) if job.pretrained else None,
    )


def scoring_fingerprint(job: Job, splits: Sequence[str]) -> dict[str, Any]:
    """What decides the scores on these splits, given the weights."""
    record: dict[str, Any] = {"options": job.spec.scoring.model_dump(mode="json")}
    if not job.spec.reuse_across_code:
        record["code"] = SCORES_CODE[:_KEY_PART_LENGTH]
    for split in splits:
        names = [(case.name, case.patient) for case in job.dataset.cases(split)]
        record[split] = digest(names, job.dataset.content_digest(split))
    return record


def segmentation_folder(job: Job) -> RunFolder:
    repeat = f"fold{job.spec.data.fold}-seed{job.spec.seed}"
    return keyed_folder(job.spec, job.study, job.variant, repeat, job.fingerprint)


def pretraining_folder(job: PretrainingJob) -> RunFolder:
    fingerprint = _fingerprint(job.spec, **job.data_fingerprint())
    return keyed_folder(job.spec, job.study, job.variant, f"seed{job.spec.seed}", fingerprint)


def keyed_folder(
    spec: JobSpec, study: str, variant: str, repeat: str, fingerprint: Fingerprint
) -> RunFolder:
    """The key is a hash of the recipe, then one of the code that carries it out."""
    parent = study_folder(spec.output_dir, study) / folder_name(variant)
    recipe = digest(fingerprint.settings, fingerprint.derived, fingerprint.option_files)
    stem = f"{repeat}-{recipe[:_KEY_PART_LENGTH]}"
    exact = RunFolder(parent / f"{stem}{_code_key(fingerprint.code, fingerprint.user_code)}")
    if spec.reuse_across_code and not exact.summary.exists():
        earlier = oldest_first(map(RunFolder, parent.glob(f"{stem}*")))
        finished = [folder for folder in earlier if folder.summary.exists()]
        return (finished or earlier or [exact])[-1]
    return exact


def has_todays_code(folder: RunFolder, spec: JobSpec) -> bool:
    return folder.key.endswith(_code_key(WEIGHTS_CODE, spec_code(spec)))


def _code_key(own: str, users: Mapping[str, str]) -> str:
    return digest(own, users)[:_KEY_PART_LENGTH]


def _fingerprint(spec: JobSpec, **derived: object) -> Fingerprint:
    settings = weights_settings(spec)
    return Fingerprint(
        settings=settings,
        derived=derived,
        code=WEIGHTS_CODE,
        user_code=spec_code(spec),
        option_files=_option_files(settings),
    )


def _option_files(settings: Mapping[str, Any]) -> dict[str, str]:
    """A callback's are left out, since it is more likely to write them than to read them."""
    given = [v for key, v in settings.items() if ".options." in key and "callbacks." not in key]
    values = [one for value in given for one in (value if isinstance(value, list) else [value])]
    # Unlike Path.is_file, this takes any text, however long.
    files = [one for one in values if isinstance(one, str) and os.path.isfile(one)]  # noqa: PTH113
    return {
        file: _digest_at(Path(file).absolute(), Path(file).stat().st_ctime_ns) for file in files
    }


@cache
def _digest_at(file: Path, changed_at_ns: int) -> str:
    return file_digest(file)


def _dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
