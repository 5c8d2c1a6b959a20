"""From run folders to a `Segmenter`."""

import copy
import logging
import textwrap
from pathlib import Path

from torch import nn

from segexp.errors import UserError
from segexp.hardware import Hardware
from segexp.inference.ensemble import find_runs
from segexp.inference.onnx_network import load_onnx
from segexp.inference.segmenter import Member, Segmenter
from segexp.models.build import build_network
from segexp.models.foreign import Foreign
from segexp.models.network import Network, normalises_per_image
from segexp.records.checkpoint import read_trained
from segexp.specs.train import ScoringSpec

log = logging.getLogger(__name__)


def load_member(source: str | Path, body: nn.Module | None = None) -> Member:
    """From a run's folder, a checkpoint of `SegmentationModule`, or an exported file."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".onnx" and path.is_file():
        return load_onnx(path)
    trained = read_trained(path)
    spec, plan, record = trained.spec, trained.plan, trained.record
    if body is None and not trained.has_architecture:
        raise UserError(
            f"{path} holds the weights of your own network, and none of its code. Build that "
            "network, and pass it: segexp.load_run(path, network=...)."
        )
    module = build_network(spec, plan, spec.seed) if body is None else body
    try:
        module.load_state_dict(trained.weights)
    except RuntimeError as error:
        cause = textwrap.shorten(str(error).splitlines()[1], 200)
        raise UserError(f"The weights in {path} do not fit the network: {cause}") from error
    network = module if isinstance(module, Network) else Foreign(module)
    network.fit_to(plan)
    if record["format_version"] == 1 and network.sees_whole_image is None:
        network.sees_whole_image = normalises_per_image(network)  # as that run was scored
    if record.get("outcome") == "collapsed":
        log.warning("The run %s collapsed: its output is constant.", path)
    return Member(network.eval(), plan, spec, path, record["train_scans"])


def load_run(
    *folders: str | Path,
    largest_component: bool | None = None,
    flips: bool | None = None,
    accelerator: str = "auto",
    network: nn.Module | None = None,
    check_intensities: bool = True,
) -> Segmenter:
    """Load a run, or an ensemble: several runs, or the variant's folder that holds its folds.

    An exported file or a checkpoint of `SegmentationModule` serves as a run. If that wrapped your
    own module, pass one like it as `network`. Options left out are as the first run was scored.
    """
    members = [load_member(folder, copy.deepcopy(network)) for folder in find_runs(folders)]
    first = members[0]
    for member in members[1:]:
        if conflict := first.plan.ensemble_conflict(member.plan):
            raise UserError(
                f"{first.folder} and {member.folder} cannot form an ensemble: they differ in "
                f"{conflict}."
            )
    spec, scored = first.spec, dict(first.spec.scoring)
    chosen = {"largest_component": largest_component, "flips": flips}
    scoring = ScoringSpec.parse(scored | {k: v for k, v in chosen.items() if v is not None})
    hardware = Hardware.choose(accelerator, spec.trainer.precision)
    return Segmenter(members, hardware, scoring, check_intensities).freeze()
