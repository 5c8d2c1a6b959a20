"""Scoring a trained run from its checkpoint, and writing what it found."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from segexp.evaluation.scorecard import Scorecard, write_scorecards
from segexp.evaluation.scoring import score_split
from segexp.files import PACKAGE, digest, source_digest
from segexp.hardware import Hardware
from segexp.inference.segmenter import Member, Segmenter
from segexp.metrics.cases import PROTOCOLS
from segexp.models.build import build_network, count_parameters, training_flops_per_slice
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.records.formats import Parameters, Summary, write_record
from segexp.records.tables import write_table
from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_confusion, draw_curves, draw_examples
from segexp.runs.job import Job

_SCORING_CODE = ("inference", "evaluation", "metrics")


def scoring_record(job: Job) -> dict[str, Any]:
    """What decides the scores, given the weights."""
    record: dict[str, Any] = {"options": job.spec.scoring.model_dump(mode="json")}
    if not job.spec.reuse_across_code:
        record["code"] = source_digest(*(PACKAGE / name for name in _SCORING_CODE))[:8]
    for split in ("val", "test") if job.spec.test else ("val",):
        names = [case.name for case in job.dataset.cases(split)]
        record[split] = digest(names, job.dataset.content_digest(split))
    return record


def is_done(job: Job) -> bool:
    """Trained, and scored at least as the job asks."""
    if not job.folder.summary.exists():
        return False
    return scoring_record(job).items() <= job.folder.read_summary().scoring.items()


def write_results(job: Job, hardware: Hardware) -> Summary:
    spec, dataset, folder = job.spec, job.dataset, job.folder
    checkpoint = read_checkpoint(folder.checkpoint)
    progress = checkpoint["segexp"]
    network = build_network(spec, dataset.plan, spec.seed)
    network.load_state_dict(network_weights(checkpoint))
    slices_seen = progress["steps_done"] * dataset.batch_size
    flops = slices_seen * training_flops_per_slice(network, dataset.plan)

    status, cards, scoring = progress["outcome"], [], scoring_record(job)
    if status != "diverged":
        member = Member(network, dataset.plan, spec)
        segmenter = Segmenter([member], hardware, spec.scoring).freeze()
        splits = [split for split in ("val", "test") if split in scoring and dataset.cases(split)]
        cards = [score_split(segmenter, dataset, name, spec.scoring.protocols) for name in splits]
        if cards[0].constant if cards else progress["history"][-1].get("val_constant"):
            status = "collapsed"

    # Without its summary the run counts as unscored, so a crash from here on misleads nobody.
    folder.summary.unlink(missing_ok=True)
    write_table(folder.history, progress["history"])
    if status != "diverged":
        write_scorecards(folder.path, cards)
    _draw(job, progress["history"], cards)
    summary = Summary(
        status=status,
        study=job.study,
        variant=job.variant,
        axes=spec.axes,
        fold=spec.data.fold,
        seed=spec.seed,
        key=folder.key,
        data=dataset.record(),
        protocol=PROTOCOLS["default"],
        scoring=scoring,
        scores={card.split: card.scores() for card in cards},
        parameters=Parameters(**count_parameters(network)),
        steps=progress["steps_done"],
        batch_size=dataset.batch_size,
        train_seconds=progress["seconds"],
        train_flops=flops,
        slices_per_second=slices_seen / progress["seconds"],
        predict_ms_per_slice=cards[0].predict_ms_per_slice if cards else None,
        pretraining=job.pretrained.record if job.pretrained else None,
        finished_at=datetime.now(UTC),
        versions=versions(),
        hardware=progress["hardware"],
    )
    write_record(folder.summary, summary)
    return summary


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
