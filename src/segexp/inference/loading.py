"""From run folders to a `Segmenter`."""

import copy
import logging
from pathlib import Path
from typing import Any

from torch import nn

from segexp.errors import UserError
from segexp.hardware import Hardware
from segexp.inference.ensemble import find_runs
from segexp.inference.segmenter import Member, Segmenter
from segexp.models.build import build_network
from segexp.models.foreign import Foreign
from segexp.models.network import Network, normalises_per_image
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.records.folders import RunFolder
from segexp.specs.data import Plan
from segexp.specs.train import ScoringSpec, TrainSpec
from segexp.user_code import warn_if_edited

log = logging.getLogger(__name__)


def load_member(source: str | Path, body: nn.Module | None = None) -> Member:
    """From a run's folder, or from a checkpoint of `SegmentationModule`."""
    path = Path(source).expanduser()
    file = path if path.is_file() else RunFolder(path).checkpoint
    if not file.is_file():
        raise UserError(f"{path} is not a run folder: it has no checkpoints/last.ckpt.")
    checkpoint = read_checkpoint(file)
    record = checkpoint["segexp"]
    outcome = record.get("outcome", "finished")  # only the command line's runs have one
    if outcome == "diverged" or (outcome is None and path.is_dir()):
        fault = outcome or "has not finished. Repeat its command first"
        raise UserError(f"The run {path} {fault}.")
    if "plan" not in record and "outcome" in record:
        raise UserError(f"{path} is a pretraining run, which segments nothing.")
    if "plan" not in record:
        raise UserError(
            f"{path} does not say how to prepare a scan: it was not trained with a segexp "
            "DataModule as datamodule=. Load it with SegmentationModule.load_from_checkpoint."
        )
    warn_if_edited(record.get("user_code", {}), path)
    config = record["config"]
    if "outcome" not in record:
        described = checkpoint["hyper_parameters"]["network"]
        if not (described or body):
            raise UserError(
                f"{path} holds the weights of your own network, and none of its code. Build "
                "that network, and pass it: segexp.load_run(path, network=...)."
            )
        config = config | (described["spec"] if described else {})
    spec, plan = TrainSpec.parse(config), Plan.parse(record["plan"])
    network = _with_weights(body or build_network(spec, plan, spec.seed), checkpoint, path)
    network.fit_to(plan)
    if record["format_version"] == 1 and network.sees_whole_image is None:
        network.sees_whole_image = normalises_per_image(network)  # as that run was scored
    if outcome == "collapsed":
        log.warning("The run %s collapsed: its output is constant.", path)
    return Member(network.eval(), plan, spec, path, record["train_scans"])


def _with_weights(network: nn.Module, checkpoint: dict[str, Any], path: Path) -> Network:
    try:
        network.load_state_dict(network_weights(checkpoint))
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[1].split())[:200]
        raise UserError(f"The weights in {path} do not fit the network: {cause}") from error
    return network if isinstance(network, Network) else Foreign(network)


def load_run(
    *folders: str | Path,
    largest_component: bool | None = None,
    flips: bool | None = None,
    accelerator: str = "auto",
    network: nn.Module | None = None,
    check_intensities: bool = True,
) -> Segmenter:
    """Load a run, or an ensemble: several runs, or the variant's folder that holds its folds.

    A checkpoint of `SegmentationModule` serves as a run. If that wrapped your own module, pass
    one like it as `network`. Options left out are as the first run was last scored.
    """
    members = [load_member(folder, copy.deepcopy(network)) for folder in find_runs(folders)]
    first = members[0]
    for member in members[1:]:
        if conflict := first.plan.ensemble_conflict(member.plan):
            raise UserError(
                f"{first.folder} and {member.folder} cannot form an ensemble: they differ in "
                f"{conflict}."
            )
    spec, run = first.spec, RunFolder(first.folder)
    scored = run.read_summary().scoring["options"] if run.summary.exists() else dict(spec.scoring)
    chosen = {"largest_component": largest_component, "flips": flips}
    scoring = ScoringSpec.parse(scored | {k: v for k, v in chosen.items() if v is not None})
    hardware = Hardware.choose(accelerator, spec.trainer.precision)
    return Segmenter(members, hardware, scoring, check_intensities).freeze()
