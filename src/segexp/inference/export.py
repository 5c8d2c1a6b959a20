"""A run's network and preprocessing as one file: a checkpoint, or ONNX that says how to feed it."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from segexp.data.intensity import describe_outliers
from segexp.data.planning.components import Postprocessing
from segexp.errors import UserError, import_extra
from segexp.files import replacing
from segexp.inference.onnx_network import OnnxNetwork
from segexp.inference.segmenter import Member
from segexp.plugins import explaining_failures
from segexp.records.formats import FORMAT_VERSION
from segexp.specs.data import Intensity, Plan
from segexp.specs.network import NetworkSpec
from segexp.user_code import user_code
from segexp.volumes.volume import PLANES

_TOLERANCE = 1e-3  # in probability


def export_checkpoint(member: Member, path: Path) -> None:
    if isinstance(member.network, OnnxNetwork):
        raise UserError(f"{member.folder} is exported already. Give its run.")
    record = _record(member)
    record["config"] |= member.spec.model_dump(mode="json", include=set(NetworkSpec.model_fields))
    if member.spec.init.weights:  # the network then rescales its input
        record["config"]["init"] = {"name": "finetune", "weights": "exported"}
    record["user_code"] = user_code(record["config"])
    weights = {f"network.{name}": tensor for name, tensor in member.network.state_dict().items()}
    content = io.BytesIO()  # a file would put its own name in the archive
    torch.save({"state_dict": weights, "segexp": record}, content)
    with replacing(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def export_onnx(member: Member, path: Path) -> float:
    """Write the file only if onnxruntime agrees with torch, and return their largest difference."""
    if isinstance(member.network, OnnxNetwork):
        raise UserError(f"{member.folder} is exported already. Give its run.")
    import_extra("onnxscript", "onnx")
    free_sizes = member.plan.spatial_dims == 2  # 3D always predicts in windows of one size
    try:
        content, difference = _checked(member, free_sizes)
    except UserError:
        if not (free_sizes and member.network.needs_sliding_window()):
            raise
        content, difference = _checked(member, free_sizes=False)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return difference


def _checked(member: Member, free_sizes: bool) -> tuple[bytes, float]:
    model = _convert(member, free_sizes)
    for key, value in _metadata(member).items():
        model.metadata_props.add(key=key, value=value)
    content, patch = model.SerializeToString(), member.plan.patch_size
    others = [(3, patch[0] + 5, 2 * patch[1] - 3), (2, 37, 53)] if free_sizes else [(3, *patch)]
    generator, differences = torch.Generator().manual_seed(0), []
    with explaining_failures("This network does not survive export"), torch.inference_mode():
        exported = OnnxNetwork(content)
        for batch, *size in ((1, *patch), *others):
            images = torch.randn(batch, member.plan.in_channels, *size, generator=generator)
            found, expected = (net(images).softmax(1) for net in (exported, member.network))
            differences.append((found - expected).abs().max())
    difference = float(torch.stack(differences).max())
    if not difference <= _TOLERANCE:
        raise UserError(
            f"This network does not survive export: onnxruntime's probabilities differ from "
            f"torch's by {difference:.2g}. Nothing was written."
        )
    return content, difference


def _convert(member: Member, free_sizes: bool) -> Any:
    # Sizes that need padding, and all differ, so that the tracer takes none of them for granted.
    rows = max(member.plan.patch_size) + 3
    size = (rows, rows + 2 * member.network.stride[1] + 2) if free_sizes else member.plan.patch_size
    free = {0: "batch", 2: "rows", 3: "columns"} if free_sizes else {0: "batch"}
    try:
        with _silenced():
            program = torch.onnx.export(
                member.network,
                (torch.zeros(2, member.plan.in_channels, *size),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=(free,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter reports each attempt, in logs, warnings and whole printed graphs."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def _record(member: Member) -> dict[str, Any]:
    """What prediction needs besides the network. It names no path, dataset or case."""
    spec = member.spec
    inputs = {*Plan.model_fields, "normalization", "window_hu", "spatial_dims"}
    inputs -= {"classes", "ignore_label"}
    config = {
        "data": spec.data.model_dump(mode="json", include=inputs),
        "augment": {"flips": spec.augment.flips},
        "scoring": spec.scoring.model_dump(mode="json"),
        "trainer": {"precision": spec.trainer.precision},
    }
    return {
        "format_version": FORMAT_VERSION,
        "outcome": "finished",
        "config": config,
        "plan": _nameless(member.plan).model_dump(mode="json"),
        "train_scans": list(member.train_scans),  # hashes, for the leak guard
    }


def _nameless(plan: Plan) -> Plan:
    return plan.model_copy(update={"dataset": "exported"})


def _metadata(member: Member) -> dict[str, str]:
    plan = member.plan
    return {
        "segexp": json.dumps(_record(member)),
        "segexp_version": version("segexp"),
        "synthetic": json.dumps(plan.synthetic),
        "classes": json.dumps(["background", *plan.class_names]),
        "label_ids": json.dumps([0, *plan.classes]),
        "sliding_window": json.dumps(member.network.needs_sliding_window()),
        "plan": _nameless(plan).model_dump_json(),
        "preprocessing": " ".join(_preprocessing(member)),
        "postprocessing": " ".join(_postprocessing(member)),
    }


def _preprocessing(member: Member) -> list[str]:
    plan = member.plan
    planes = PLANES if plan.slice_axis == "coarsest" else {plan.slice_axis: PLANES[plan.slice_axis]}
    directions = ", ".join(f"{axes} if {plane}" for plane, axes in planes.items())
    steps = [
        f"Slice along the {plan.slice_axis} axis, with (slice, row, column) increasing towards "
        f"{directions}."
        if plan.oriented
        else "Keep the axes of the training arrays, slices first.",
        "Give NaN and infinite voxels the volume's lowest value.",
        *(f"Channel {index}: {_normalisation(one)}." for index, one in enumerate(plan.intensity)),
    ]
    if plan.headerless_windowed:
        steps.append("Preprocessed files in [0, 1] have been windowed already.")
    if plan.spacing_mm or plan.resize:
        grid = f"{plan.spacing_mm:g} mm" if plan.spacing_mm else f"{list(plan.resize or ())} pixels"
        steps.append(f"Resample each slice to {grid}, bilinearly with antialiasing.")
    if plan.slice_spacing_mm:
        steps.append(f"Resample likewise to slices {plan.slice_spacing_mm:g} mm apart.")
    if plan.crop:
        steps.append(f"Crop or zero-pad about the centre to {list(plan.crop)} pixels.")
    if plan.context:
        steps.append(
            f"Stack the channels of slices k-{plan.context} to k+{plan.context}, in that order; "
            "the first and last slice stand in beyond the ends."
        )
    if plan.context_mm:
        steps.append(f"Those neighbours lie {plan.context_mm:g} mm apart, to the nearest slice.")
    if plan.spatial_dims == 3:
        steps.append("A scan with fewer slices than a window repeats its first and last.")
    if plan.repeat_channels > 1:
        steps.append(f"Repeat the whole stack of channels {plan.repeat_channels} times.")
    if member.network.needs_sliding_window():
        steps.append(
            f"Predict in half-overlapping windows of {plan.patch_text}, each weighted by a "
            "Gaussian whose sigma is a sixth of its side."
        )
    return steps


def _normalisation(intensity: Intensity) -> str:
    outliers = f"{describe_outliers(intensity.reach)}; then " if intensity.reach else ""
    return outliers + _scaling(intensity)


def _scaling(intensity: Intensity) -> str:
    if intensity.method == "zscore":
        return "subtract the volume's mean and divide by its standard deviation"
    if intensity.window_hu:
        return "clip to [{:g}, {:g}] and scale that to [0, 1]".format(*intensity.window_hu)
    return "scale the volume's range to [0, 1]"


def _postprocessing(member: Member) -> list[str]:
    steps = [
        "Take the softmax over axis 1, bring it linearly back to the scan's grid, take the "
        "argmax and look it up in label_ids."
    ]
    if rule := Postprocessing.of([member.plan], member.spec.scoring.largest_component).describe():
        steps.append(rule)
    return steps
