"""From run folders to a `Segmenter`."""

import logging
from pathlib import Path

from segexp.errors import UserError
from segexp.hardware import Hardware
from segexp.inference.ensemble import find_runs
from segexp.inference.segmenter import Member, Segmenter
from segexp.models.build import build_network
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.records.folders import RunFolder
from segexp.specs.data import Plan
from segexp.specs.train import ScoringSpec, TrainSpec

log = logging.getLogger(__name__)


def load_member(folder: str | Path) -> Member:
    run = RunFolder(Path(folder).expanduser())
    if not run.checkpoint.is_file():
        raise UserError(f"{run.path} is not a run folder: it has no checkpoints/last.ckpt.")
    checkpoint = read_checkpoint(run.checkpoint)
    record = checkpoint["segexp"]
    if record["outcome"] in (None, "diverged"):
        fault = "diverged" if record["outcome"] else "has not finished. Repeat its command first"
        raise UserError(f"The run {run.path} {fault}.")
    if "plan" not in record:
        raise UserError(f"{run.path} is a pretraining run, which segments nothing.")
    spec, plan = TrainSpec.parse(record["config"]), Plan.parse(record["plan"])
    network = build_network(spec, plan, spec.seed)
    network.load_state_dict(network_weights(checkpoint))
    if record["outcome"] == "collapsed":
        log.warning("The run %s collapsed: its output is constant.", run.path)
    return Member(network.eval(), plan, spec, run.path, record["train_scans"])


def load_run(
    *folders: str | Path,
    largest_component: bool | None = None,
    flips: bool | None = None,
    accelerator: str = "auto",
) -> Segmenter:
    """Load a run, or an ensemble: several runs, or the variant's folder that holds its folds.

    Options left out are as the first run was last scored.
    """
    members = [load_member(folder) for folder in find_runs(folders)]
    own = {"patch_size", "whole_slices", "context", "repeat_channels"}
    first = members[0]
    for member in members[1:]:
        for key, value in member.plan:
            # As text, because the order of the classes matters.
            if key not in own and repr(value) != repr(getattr(first.plan, key)):
                raise UserError(
                    f"{first.folder} and {member.folder} cannot form an ensemble: they differ in "
                    f"{key}."
                )
    spec, run = first.spec, RunFolder(first.folder)
    scored = run.read_summary().scoring["options"] if run.summary.exists() else dict(spec.scoring)
    chosen = {"largest_component": largest_component, "flips": flips}
    scoring = ScoringSpec.parse(scored | {k: v for k, v in chosen.items() if v is not None})
    hardware = Hardware.choose(accelerator, spec.trainer.precision)
    return Segmenter(members, hardware, scoring).freeze()
