"""Reading `last.ckpt`, which holds tensors and plain values only."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from segexp.errors import UserError
from segexp.files import file_error
from segexp.records.folders import RunFolder
from segexp.records.formats import check_format
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec
from segexp.user_code import warn_if_edited


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Lightning's checkpoint. Under `segexp` are the format version, config, plan and progress."""
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch.load skips the checksums
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["segexp"]["format_version"]
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise file_error("read", path, error) from error
    except (pickle.UnpicklingError, KeyError, TypeError, IndexError) as error:
        raise UserError(f"{path} is not a segexp checkpoint.") from error
    except (OSError, RuntimeError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is damaged ({str(error).splitlines()[0]}). Restore it, or delete it to train "
            "that run afresh."
        ) from error
    check_format(version, path)
    return checkpoint


def network_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    weights = checkpoint["state_dict"].items()
    return {k.removeprefix("network."): v for k, v in weights if k.startswith("network.")}


@dataclass(frozen=True)
class Trained:
    """A segmentation network, as a run, an exported file or a stock Trainer stored it."""

    spec: TrainSpec
    plan: Plan
    weights: dict[str, torch.Tensor]
    record: dict[str, Any]  # all that the checkpoint holds under `segexp`
    has_architecture: bool  # False if a user's own object was trained, which `spec` cannot build


def read_trained(path: Path) -> Trained:
    """From a run's folder, or from a checkpoint."""
    run = RunFolder(path)
    if not (path.is_file() or run.checkpoint.is_file()):
        raise UserError(f"{path} is not a run folder: it has no checkpoints/last.ckpt.")
    checkpoint = read_checkpoint(path if path.is_file() else run.checkpoint)
    record = checkpoint["segexp"]
    from_stock_trainer = "outcome" not in record
    if not from_stock_trainer and record["outcome"] in (None, "diverged"):
        fault = record["outcome"] or "has not finished. Repeat its command first"
        raise UserError(f"The run {path} {fault}.")
    if "plan" not in record and from_stock_trainer:
        raise UserError(
            f"{path} does not say how to prepare a scan: it was not trained with a segexp "
            "DataModule as datamodule=. Load it with SegmentationModule.load_from_checkpoint."
        )
    if "plan" not in record:
        raise UserError(f"{path} is a pretraining run, which segments nothing.")
    warn_if_edited(record.get("user_code", {}), path)
    described = checkpoint["hyper_parameters"]["network"] if from_stock_trainer else {"spec": {}}
    config = record["config"] | (described["spec"] if described else {})
    if run.summary.is_file():  # it may have been scored again since
        config["scoring"] = run.read_summary().scoring["options"]
    spec, plan = TrainSpec.parse(config), Plan.parse(record["plan"])
    return Trained(spec, plan, network_weights(checkpoint), record, bool(described))
