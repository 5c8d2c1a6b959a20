"""Study folders in the real formats, with made-up scores whose true differences are known."""

import json
import shutil
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import product

import numpy as np
from PIL import Image

from segexp.records.folders import RunFolder, folder_name
from segexp.records.formats import PlannedRun, Pretraining, StudyRecord, Summary, write_record
from segexp.records.tables import write_table
from segexp.reporting.scores import load_scores
from segexp.reporting.study import load_study
from segexp.reporting.verdicts.display import DisplayNames
from segexp.reporting.verdicts.findings import examine
from segexp.specs.naming import variant_name
from segexp.specs.report import ReportSpec
from segexp.specs.train import TrainSpec

CLASSES = ("rv", "myo", "lv")
MEASURES = {
    "lv_edv_ml": 160,
    "lv_esv_ml": 90,
    "lv_ef_percent": 45,
    "rv_edv_ml": 150,
    "rv_esv_ml": 80,
    "rv_ef_percent": 48,
    "myo_mass_g": 130,
    "wall_thickness_mean_mm": 8,
}
CONFIG = TrainSpec.parse(
    {
        "optim": {"name": "muon", "schedule": "linear", "warmup": 0.05},
        "augment": {"rotation_degrees": 25, "gamma": 1.6},
    }
).model_dump(mode="json")
START = datetime(2020, 1, 1, tzinfo=UTC)


@dataclass
class Variant:
    effect: float = 0.0
    axes: dict = field(default_factory=dict)
    parameters: int = 800_000
    outcomes: dict = field(default_factory=dict)  # seed to collapsed, diverged, crashed or missing
    pretraining: Pretraining | None = None
    early_effect: float | None = None  # at a share of the budget; by default `effect`
    class_effects: dict = field(default_factory=dict)
    unfiltered_effect: float | None = None  # gives the runs post-processing
    run_noise: float | None = None  # by default the study's
    patient_noise: float = 0.0  # it suits some patients, and in every run the same ones
    lr: float = 0.008
    summary: dict = field(default_factory=dict)


@dataclass
class GeneratedStudy:
    path: object
    patients: int = 10
    spacing_known: bool = True
    splits: tuple = ("val",)
    extras: bool = False  # curves, pixel scores, cardiac measures, overlays and other protocols
    run_noise: float = 0.001
    dataset: str = "phantom"
    classes: tuple = CLASSES
    rise_steps: int = 150
    written: int = 0

    def sweep(self, variants, seeds=3, folds=1, planned=True, budgets=(1,), **record):
        plan = []
        for (name, variant), budget in product(variants.items(), budgets):
            for fold, seed in product(range(folds), range(seeds)):
                path = self.run(name, variant, seed, fold, budget=budget).path
                repeat = {"variant": name, "fold": fold, "seed": seed, "budget": budget}
                plan.append(PlannedRun(**repeat, folder=str(path.relative_to(self.path))))
        if planned:
            record = {"commands": ["segexp train -m sweeps=made_up"], **record}
            record.setdefault("baseline", next(iter(variants)))
            axes = {name: variant.axes for name, variant in variants.items()}
            study = StudyRecord(variants=axes, runs=plan, **record)
            write_record(self.path / "study.json", study)
        return self.path

    def run(self, name, variant, seed, fold=0, key="aaaa", budget=1, **changes):
        self.written += 1
        rng = np.random.default_rng(self.written)
        parent = folder_name(name if budget == 1 else f"{name},budget={budget}")
        folder = RunFolder(self.path / parent / f"fold{fold}-seed{seed}-{key}")
        status = variant.outcomes.get(seed, "finished")
        folder.path.mkdir(parents=True)
        if status == "missing":
            shutil.rmtree(folder.path)
        if status in ("missing", "crashed"):
            return folder
        numbers = {"val": range(fold * self.patients, (fold + 1) * self.patients)}
        numbers["train"] = range(500, 540)
        numbers["test"] = range(900, 900 + self.patients)
        is_early = budget < 1 and variant.early_effect is not None
        effect = variant.early_effect if is_early else variant.effect
        level = 0.05 if status == "collapsed" else 0.87 + effect
        level += rng.normal(0, variant.run_noise or self.run_noise)
        scores = {}
        if status != "diverged":
            cases = {s: self._cases(rng, s, numbers[s], level, variant) for s in self.splits}
            rows = [row for rows in cases.values() for row in rows]
            write_table(folder.cases, rows)
            scores = {split: self._scores(rng, rows) for split, rows in cases.items()}
            if variant.unfiltered_effect is not None:
                change = variant.unfiltered_effect - effect
                unfiltered = [row | {"dice": row["dice"] + change} for row in rows]
                write_table(folder.path / "cases-unfiltered.csv", unfiltered)
                changes["postprocessing"] = "Keep the largest component."
        config = CONFIG | {"optim": CONFIG["optim"] | {"lr": variant.lr}}
        folder.config.write_text(json.dumps(config))
        if self.extras:
            self._write_extras(rng, folder, status, numbers["val"], level)
        cost = variant.parameters / 800_000
        data = {
            "name": self.dataset,
            "synthetic": True,
            "split": "kfold",
            "classes": self.classes,
            "patients": {split: [f"patient{n:03}" for n in ns] for split, ns in numbers.items()},
            "truth_digests": {"val": f"fold{fold}", "test": "test"},
        }
        summary = {
            "status": status,
            "study": self.path.name,
            "variant": name,
            "axes": variant.axes,
            "fold": fold,
            "seed": seed,
            "key": key,
            "data": data | changes.pop("data", {}),
            "protocol": "Per case in 3D and in mm.",
            "scores": scores,
            "parameters": {"trainable": variant.parameters, "frozen": 0},
            "steps": round(1000 * budget),
            "batch_size": 8,
            "train_seconds": rng.normal(120, 3) * cost**0.5,
            "train_flops": 2.6e13 * cost,
            "slices_per_second": 70,
            "predict_ms_per_slice": rng.normal(9, 0.3) * cost**0.5,
            "pretraining": variant.pretraining,
            "finished_at": START + timedelta(minutes=self.written),
            "versions": {"segexp": "0.1.0"},
            "hardware": "no hardware",
        }
        write_record(folder.summary, Summary.model_validate(summary | variant.summary | changes))
        return folder

    def _cases(self, rng, split, numbers, level, variant):
        rows = []
        for number in numbers:
            for phase in ("ED", "ES"):
                for index, name in enumerate(self.classes):
                    dice = (
                        level
                        + 0.03 * np.sin(number)
                        + 0.01 * (index % 3 - 1)
                        + rng.normal(0, 0.004)
                    )
                    dice += variant.class_effects.get(name, 0)
                    dice += variant.patient_noise * (-1) ** number
                    mm = 40 * (1 - dice) if self.spacing_known else None
                    patient = f"patient{number:03}"
                    rows.append(
                        {"case": f"{patient}_{phase}", "patient": patient, "split": split}
                        | {"class": name, "dice": dice, "iou": dice / (2 - dice)}
                        | {"hd_mm": mm and 2 * mm, "hd95_mm": mm, "assd_mm": mm and mm / 4}
                        | {"nsd": mm and dice, "empty": "", "phase": phase}
                    )
        return rows

    def _scores(self, rng, rows):
        def means(rows):
            columns = ("dice", "iou", "hd_mm", "hd95_mm", "assd_mm", "nsd")
            return {c: rows[0][c] and float(np.mean([row[c] for row in rows])) for c in columns}

        scores = {f"mean_{column}": mean for column, mean in means(rows).items()}
        count = len(self.classes)
        scores["per_class"] = {name: means(rows[i::count]) for i, name in enumerate(self.classes)}
        if self.extras:
            dice = scores["mean_dice"]
            confusion = np.diag([1e6, *[1e4 * dice] * count])
            confusion += rng.uniform(0, 3e3 * (1 - dice), confusion.shape)
            confusion[1:, 0] += 5e3 * (1 - dice)
            scores["pixel"] = {
                "accuracy": confusion.trace() / confusion.sum(),
                "auc": 0.9 + dice / 10,
                "average_precision": dice**0.5,
                "confusion": confusion.astype(int).tolist(),
            }
            scores["protocols"] = {"slicewise": {"mean_dice": dice - 0.04, "mean_hd_px": 4 / dice}}
        return scores

    def _write_extras(self, rng, folder, status, numbers, level):
        history = []
        for step in range(10, 210 if status == "diverged" else 1010, 10):
            dice = level * (1 - np.exp(-step / self.rise_steps))
            loss = 1.3 - 1.2 * dice + rng.normal(0, 0.02)
            loss = np.exp(step / 20) if status == "diverged" else loss
            validated = dice + rng.normal(0, 0.002) if step % 250 == 0 else None
            history.append({"step": step, "loss": loss, "lr": 1e-3, "val_mean_dice": validated})
        write_table(folder.history, history)
        if status == "diverged":
            return
        cardiac = [
            {"patient": f"patient{number:03}", "split": "val", "group": "NOR", "measure": measure}
            | {"true": (true := size * (1 + 0.3 * np.sin(number)))}
            | {"pred": true * rng.normal(1, 0.3 * (1 - level))}
            for number in numbers
            for measure, size in MEASURES.items()
        ]
        write_table(folder.cardiac, cardiac)
        folder.figures.mkdir()
        Image.new("RGB", (600, 200), (40, 40, 40)).save(folder.figures / "worst.png")


def examined(study, **options):
    """A study's findings, without drawing anything."""
    spec = ReportSpec(study=str(study.path), **options)
    scores = load_scores(load_study(study.path, spec.split), spec.split)
    return examine(scores, spec, DisplayNames.read(spec.names))


def verdicts_of(study, **options):
    return examined(study, **options).verdicts.set_index("variant")["verdict"].to_dict()


def crossed(effect, **axes):
    """Variants over all the axes' levels. `effect` gives each one's from its levels."""
    cells = [dict(zip(axes, levels, strict=True)) for levels in product(*axes.values())]
    return {variant_name(cell): Variant(effect(*cell.values()), cell) for cell in cells}
