"""An exported ONNX file as a network, which needs none of the code that trained it."""

import json
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from segexp.environment import environment
from segexp.errors import UserError, import_extra
from segexp.inference.segmenter import Member
from segexp.models.network import Network
from segexp.plugins import explaining_failures
from segexp.records.formats import check_format
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec


class OnnxNetwork(Network):
    """It runs on the CPU in float32, and pads its input itself."""

    stride = ()

    def __init__(self, content: bytes) -> None:
        super().__init__()
        with environment({"ORT_DISABLE_TELEMETRY": "1"}):  # it reports to its maker by default
            runtime = import_extra("onnxruntime", "onnx")
            runtime.disable_telemetry_events()
            options = runtime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            options.log_severity_level = 4  # it raises what it would log
            self.session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def heads(self, images: Tensor) -> list[Tensor]:
        (logits,) = self.session.run(None, {"images": images.float().cpu().contiguous().numpy()})
        return [torch.from_numpy(logits).to(images.device)]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a session cannot be copied, and nothing changes it


def load_onnx(path: Path) -> Member:
    with explaining_failures(f"Cannot read {path}"):
        network = OnnxNetwork(path.read_bytes())
    metadata = network.session.get_modelmeta().custom_metadata_map
    if "segexp" not in metadata:
        raise UserError(f"{path} does not say how to prepare a scan. Write it with segexp export.")
    record = json.loads(metadata["segexp"])
    check_format(record["format_version"], path)
    network.sees_whole_image = json.loads(metadata["sliding_window"])
    spec, plan = TrainSpec.parse(record["config"]), Plan.parse(record["plan"])
    return Member(network, plan, spec, path, record["train_scans"])
