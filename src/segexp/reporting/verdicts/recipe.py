"""How a study's variants were trained, in words, from their runs' records."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from segexp.errors import UserError
from segexp.reporting.scores import Scores
from segexp.reporting.study import Run
from segexp.reporting.table import listed, quoted, span
from segexp.specs.augment import AugmentSpec
from segexp.typed_files import read_yaml

Config = Mapping[str, Any]

_BY_FOLD = {"Input": "preprocessing", "Post-processing": "postprocessing"}
_NETWORKS = {"dynunet": "MONAI's DynUNet", "segresnet": "SegResNet", "swin_unetr": "Swin UNETR"}
_OPTIMISERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "muon": "Muon"}
_SCHEDULES = {
    "constant": "a constant rate",
    "poly": "polynomial decay",
    "cosine": "cosine decay",
    "linear": "linear decay",
}
_LOSSES = {
    "dice_ce": "Dice plus cross-entropy",
    "dice": "Dice",
    "hidy_dice": "squared Dice by slice",
    "hidy_dice_batch": "squared Dice over the batch",
    "ce": "cross-entropy",
    "focal": "focal",
}
_AUGMENTATIONS = {
    "flips": "mirroring ({})",
    "quarter_turns": "quarter turns",
    "rotation_degrees": "rotation (up to {:g} degrees)",
    "turn_or_rotate": "of these either turns with mirroring (50%) or rotation (25%)",
    "zoom": "zoom (up to a factor of {:g})",
    "slice_zoom": "zoom across slices (up to a factor of {:g})",
    "stretch": "stretch ({:g})",
    "elastic": "elastic deformation ({:g})",
    "gamma": "gamma ({:g})",
    "contrast": "contrast ({:g})",
    "brightness": "brightness ({:g})",
    "noise": "noise ({:g})",
    "blur": "blur ({:.0%} of samples)",
    "low_resolution": "low resolution ({:.0%} of samples)",
    "reverse_slices": "reversed slice order",
    "soft_labels": "interpolated labels",
}


class Recipe:
    def __init__(self, scores: Scores) -> None:
        self._scores = scores
        # A diverged run was never post-processed, so a variant's first sound run stands for it.
        ordered = scores.trained.sort_values("status", key=lambda s: s == "diverged", kind="stable")
        first = ordered.drop_duplicates("variant").set_index("variant")["run"]
        self.runs: dict[str, Run] = {name: first[name] for name in scores.present if name in first}
        self._items = {name: _items(run) for name, run in self.runs.items()}
        for (name, items), (topic, field) in product(self._items.items(), _BY_FOLD.items()):
            if len({getattr(run.summary, field) for run in scores.scored(name)} - {None}) > 1:
                rule = items.get(topic, "none").rstrip(".")
                items[topic] = f"{rule} (in the first fold; each chooses its own)"

    @property
    def topics(self) -> list[str]:
        return list(dict.fromkeys(topic for items in self._items.values() for topic in items))

    @property
    def budget(self) -> str:
        runs = self._scores.trained
        finished = runs[runs["status"] == "finished"]  # failed runs stop early
        runs = runs if finished.empty else finished
        is_2d = not any("3D" in wording for wording in self.groups("Network"))
        batch = span(runs["batch_size"], "slice" if is_2d else "sample")
        return f"{span(runs['steps'], 'step')} of {batch}"

    @property
    def may_postprocess(self) -> bool:
        return any(run.summary.postprocessing != "" for run in self._scores.scored())

    def groups(self, topic: str) -> dict[str, list[str]]:
        """Each wording of a topic, and the variants that it is true of."""
        groups: dict[str, list[str]] = {}
        for variant, items in self._items.items():
            if topic in items:
                groups.setdefault(items[topic], []).append(variant)
        return groups

    def stated(self, topic: str) -> str:
        """One wording, or each with its variants. Empty where the records do not tell."""
        groups = self.groups(topic)
        if [len(names) for names in groups.values()] == [len(self.runs)]:
            return next(iter(groups))
        return "; ".join(
            f"{text} for {listed(map(quoted, names))}" for text, names in groups.items()
        )

    def unused_options(self) -> Iterator[str]:
        for options, variants in self.groups("Options that do not apply").items():
            yield (
                f"The recipe's U-Net options {options} do not apply to "
                f"{listed(map(quoted, variants))}, which may explain a difference."
            )


def _items(run: Run) -> dict[str, str]:
    summary = run.summary
    items = {"Input": summary.preprocessing} if summary.preprocessing else {}
    with suppress(UserError, KeyError, TypeError):  # the verdicts do not depend on this file
        items |= _from_config(read_yaml(run.folder.config))
    if summary.postprocessing is not None and summary.scores:
        items["Post-processing"] = summary.postprocessing or "none"
    if summary.unused_options:
        items["Options that do not apply"] = listed(summary.unused_options)
    return items


def _from_config(config: Config) -> dict[str, str]:
    items = {
        "Network": _network(config["model"], config.get("data", {}).get("spatial_dims", 2)),
        "Loss": _part(config["loss"], _LOSSES),
        "Optimiser": _optimiser(config["optim"], config["trainer"]),
        "Learning rate": f"{config['optim']['lr']:.3g}",
        "Augmentation": _augmentation(config["augment"]),
    }
    if config.get("callbacks", {}).get("name", "none") != "none":
        items["Callbacks"] = _part(config["callbacks"], {"ema": "weight averaging"})
    if config["scoring"]["flips"]:
        items["Prediction"] = "averaged over mirrored inputs"
    if (is_filtered := config["scoring"]["largest_component"]) is not None:
        items["Post-processing"] = "Keep the largest component." if is_filtered else "none"
    return items


def _network(model: Config, dims: int) -> str:
    if model["architecture"] != "unet":
        return _part({**model, "name": model["architecture"]}, _NETWORKS) + " in 3D" * (dims == 3)
    if model["encoder"]:
        return f"a {dims}D U-Net with a {model['encoder']} encoder"
    norm = "no" if model["norm"] == "none" else model["norm"]
    return f"a {dims}D U-Net with {model['depth']} levels and {norm} normalisation"


def _optimiser(optim: Config, trainer: Config) -> str:
    details = [_SCHEDULES[optim["schedule"]]]
    if optim["warmup"]:
        details[0] += f" after {100 * optim['warmup']:g}% warm-up"
    if optim["weight_decay"]:
        details.append(f"weight decay {optim['weight_decay']:g}")
    if norm := trainer.get("gradient_clip_val"):
        details.append(f"gradients clipped at {norm:g}")
    if (batches := trainer.get("accumulate_grad_batches", 1)) > 1:
        details.append(f"{batches} batches a step")
    return f"{_part(optim, _OPTIMISERS)} with {listed(details)}"


def _augmentation(augment: Config) -> str:
    steps = [
        words.format(augment[key])
        for key, words in _AUGMENTATIONS.items()
        if key in augment and augment[key] != AugmentSpec.model_fields[key].default
    ]
    if augment.get("name", "none") != "none":
        steps.append(_part(augment, {}))
    return listed(steps) or "none"


def _part(part: Config, words: Mapping[str, str]) -> str:
    options = ", ".join(f"{key}={value}" for key, value in part.get("options", {}).items())
    return words.get(part["name"], part["name"]) + (f" ({options})" if options else "")
