"""Scoring a trained run from its checkpoint, and writing what it found."""

import platform
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, get_args

import numpy as np

from segexp.data.dataset import Dataset
from segexp.data.readers.base import Case
from segexp.errors import UserError
from segexp.evaluation.scorecard import Scorecard, write_scorecards
from segexp.evaluation.scoring import read_scan, score_split
from segexp.files import digest
from segexp.hardware import Hardware
from segexp.inference.archive import keeping_label_maps
from segexp.inference.segmenter import Member, Segmenter
from segexp.metrics.cases import PROTOCOLS
from segexp.models.build import build_network, count_parameters, training_flops_per_patch
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.records.damage import damaged_records, table_digest
from segexp.records.folders import RunFolder
from segexp.records.formats import Parameters, Summary, write_record
from segexp.records.tables import read_table, write_table
from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_confusion, draw_curves, draw_examples
from segexp.runs.fingerprint import scoring_fingerprint
from segexp.runs.job import Job
from segexp.specs.train import ScoringProtocol
from segexp.training.callbacks.monitor import has_collapsed

_CASES_TO_JUDGE = 3


def is_done(job: Job) -> bool:
    """Trained, scored at least as the job asks, and with every record whole."""
    if not job.folder.summary.exists() or damaged_records(job.folder):
        return False
    summary = job.folder.read_summary()
    asked = scoring_fingerprint(job, ("val", "test") if job.spec.test else ("val",))
    return summary.key == job.folder.key and asked.items() <= summary.scoring.items()


def write_results(job: Job, hardware: Hardware) -> Summary:
    spec, dataset, folder = job.spec, job.dataset, job.folder
    checkpoint = read_checkpoint(folder.checkpoint)
    progress = checkpoint["segexp"]
    network = build_network(spec, dataset.plan, spec.seed)
    network.load_state_dict(network_weights(checkpoint))
    patches_seen = progress["steps_done"] * job.samples_per_step
    flops = patches_seen * training_flops_per_patch(network, dataset.plan)

    splits = ("val", "test") if spec.test or _has_test_rows(folder) else ("val",)
    status, cards = progress["outcome"], []
    segmenter = Segmenter(
        [Member(network, dataset.plan, spec, folder.path)], hardware, spec.scoring
    )
    if status != "diverged":
        segmenter = segmenter.freeze()
        cards = [_score(job, segmenter, split) for split in splits if dataset.cases(split)]
        constant = all(card.constant for card in cards[:1]) and _ignores_structures(job, segmenter)
        if has_collapsed(progress["history"], constant):
            status = "collapsed"

    # Without its summary the run counts as unscored, so a crash from here on misleads nobody.
    folder.summary.unlink(missing_ok=True)
    write_table(folder.history, progress["history"])
    if status != "diverged":
        write_scorecards(folder.path, cards)
    _draw(job, progress["history"], cards)
    protocols = [folder.path / f"cases-{name}.csv" for name in get_args(ScoringProtocol)]
    tables = [f for f in (folder.history, folder.cases, folder.cardiac, *protocols) if f.exists()]
    summary = Summary(
        status=status,
        study=job.study,
        variant=job.variant,
        axes=spec.axes,
        fold=spec.data.fold,
        seed=spec.seed,
        key=folder.key,
        fingerprint=job.fingerprint,
        reuse_across_code=spec.reuse_across_code,
        unused_options=job.unused_options,
        data=dataset.record(),
        patient_digests=_patient_digests(dataset),
        protocol=cards[0].protocol_words()["default"] if cards else PROTOCOLS["default"],
        scoring=scoring_fingerprint(job, splits),
        preprocessing=dataset.plan.input_text,
        postprocessing=segmenter.postprocessing.describe(),
        tables={file.name: table_digest(file) for file in tables},
        scores={card.split: card.scores() for card in cards},
        parameters=Parameters(**count_parameters(network)),
        steps=progress["steps_done"],
        batch_size=job.samples_per_step,
        train_seconds=progress["seconds"],
        train_flops=flops,
        slices_per_second=patches_seen * dataset.plan.patch[0] / progress["seconds"],
        predict_ms_per_slice=cards[0].predict_ms_per_slice if cards else None,
        pretraining=job.pretrained.record if job.pretrained else None,
        finished_at=datetime.now(UTC),
        versions=versions(),
        hardware=progress["hardware"],
    )
    write_record(folder.summary, summary)
    return summary


def _has_test_rows(folder: RunFolder) -> bool:
    """Once scored, the test split is scored whenever the run is. Either record may be damaged."""
    if not (folder.summary.exists() or folder.cases.exists()):
        return False  # without importing pandas
    with suppress(UserError):
        return "test" in folder.read_summary().scoring
    with suppress(UserError, KeyError):
        return "test" in set(read_table(folder.cases)["split"])
    return False


def _score(job: Job, segmenter: Segmenter, split: str) -> Scorecard:
    with keeping_label_maps(job.folder, split, segmenter.record()) as keep:
        return score_split(segmenter, job.dataset, split, job.spec.scoring.protocols, keep=keep)


def _ignores_structures(job: Job, segmenter: Segmenter) -> bool:
    """For a run that gave one label throughout, which is right if there was nothing to find."""
    dataset = job.dataset

    def labelled(split: str) -> list[Case]:
        classes = dataset.plan.classes.keys()
        return [case for case in dataset.cases(split) if classes & dataset.surveys[case].labels]

    if labelled("val"):
        return True
    scans = (read_scan(dataset, case, dataset.plan) for case in labelled("train")[:_CASES_TO_JUDGE])
    return all(np.ptp(segmenter.predict_volume(scan.image)) == 0 for scan in scans)


def _patient_digests(dataset: Dataset) -> dict[str, str]:
    files = defaultdict(list)
    for case in (*dataset.cases("train"), *dataset.cases("val")):
        survey = dataset.surveys[case]
        files[case.patient].append((survey.image_digest, survey.label_digest))
    return {patient: digest(sorted(hashes))[:16] for patient, hashes in files.items()}


def _draw(job: Job, history: list[dict[str, Any]], cards: list[Scorecard]) -> None:
    plan, figures = job.dataset.plan, job.folder.figures
    note = SYNTHETIC_NOTE if plan.synthetic else ""
    draw_curves(figures, history, note)
    if cards and cards[0].pixel:
        draw_confusion(figures, cards[0].pixel.confusion, plan.class_names, note)
        draw_examples(figures, cards[0].examples, plan.class_names, note)


def versions() -> dict[str, str]:
    packages = ("segexp", "torch", "pytorch-lightning", "monai", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}
