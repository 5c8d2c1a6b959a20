"""Reading `last.ckpt`, which holds tensors and plain values only."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from segexp.errors import UserError
from segexp.files import file_error
from segexp.records.formats import check_format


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
