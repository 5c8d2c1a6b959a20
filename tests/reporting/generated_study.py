"""Study folders in the real formats, with made-up scores whose true differences are known."""

import shutil
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
from PIL import Image

from segexp.records.folders import RunFolder, folder_name
from segexp.records.formats import PlannedRun, Pretraining, StudyRecord, Summary, write_record
from segexp.records.tables import write_table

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
START = datetime(2020, 1, 1, tzinfo=UTC)


@dataclass
class Variant:
    effect: float = 0.0
    axes: dict = field(default_factory=dict)
    parameters: int = 800_000
    outcomes: dict = field(default_factory=dict)  # seed to collapsed, diverged, crashed or missing
    pretraining: Pretraining | None = None


@dataclass
class GeneratedStudy:
    path: object
    patients: int = 10
    spacing_known: bool = True
    splits: tuple = ("val",)
    extras: bool = False  # curves, pixel scores, cardiac measures, overlays and other protocols
    run_noise: float = 0.001
    written: int = 0

    def sweep(self, variants, seeds=3, folds=1, planned=True, **record):
        plan = [
            PlannedRun(
                variant=name,
                fold=fold,
                seed=seed,
                folder=str(self.run(name, variant, seed, fold).path.relative_to(self.path)),
            )
            for name, variant in variants.items()
            for fold in range(folds)
            for seed in range(seeds)
        ]
        if planned:
            record = {"commands": ["segexp train -m sweeps=made_up"], **record}
            record.setdefault("baseline", next(iter(variants)))
            axes = {name: variant.axes for name, variant in variants.items()}
            study = StudyRecord(variants=axes, runs=plan, **record)
            write_record(self.path / "study.json", study)
        return self.path

    def run(self, name, variant, seed, fold=0, key="aaaa", **changes):
        self.written += 1
        rng = np.random.default_rng(self.written)
        folder = RunFolder(self.path / folder_name(name) / f"fold{fold}-seed{seed}-{key}")
        status = variant.outcomes.get(seed, "finished")
        folder.path.mkdir(parents=True)
        if status == "missing":
            shutil.rmtree(folder.path)
        if status in ("missing", "crashed"):
            return folder
        numbers = {"val": range(fold * self.patients, (fold + 1) * self.patients)}
        numbers["test"] = range(900, 900 + self.patients)
        level = 0.05 if status == "collapsed" else 0.87 + variant.effect
        level += rng.normal(0, self.run_noise)
        scores = {}
        if status != "diverged":
            cases = {split: self._cases(rng, split, numbers[split], level) for split in self.splits}
            write_table(folder.cases, [row for rows in cases.values() for row in rows])
            scores = {split: self._scores(rng, rows) for split, rows in cases.items()}
        if self.extras:
            self._write_extras(rng, folder, status, numbers["val"], level)
        cost = variant.parameters / 800_000
        data = {
            "name": "phantom",
            "synthetic": True,
            "split": "kfold",
            "classes": CLASSES,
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
            "steps": 1000,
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
        write_record(folder.summary, Summary.model_validate(summary | changes))
        return folder

    def _cases(self, rng, split, numbers, level):
        rows = []
        for number in numbers:
            for phase in ("ED", "ES"):
                for index, name in enumerate(CLASSES):
                    dice = level + 0.03 * np.sin(number) + 0.01 * (index - 1) + rng.normal(0, 0.004)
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
        scores["per_class"] = {name: means(rows[i::3]) for i, name in enumerate(CLASSES)}
        if self.extras:
            dice = scores["mean_dice"]
            confusion = np.diag([1e6, *[1e4 * dice] * 3]) + rng.uniform(0, 3e3 * (1 - dice), (4, 4))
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
            dice = level * (1 - np.exp(-step / 200))
            loss = 1.3 - 1.2 * dice + rng.normal(0, 0.02)
            loss = np.exp(step / 20) if status == "diverged" else loss
            validated = dice + rng.normal(0, 0.01) if step % 250 == 0 else None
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
