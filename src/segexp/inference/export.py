"""A run's network as one ONNX file that says how to feed it."""

import json
import logging
import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from segexp.errors import UserError, import_extra
from segexp.files import replacing
from segexp.inference.segmenter import Member
from segexp.specs.data import Intensity
from segexp.volumes.volume import PLANES

_TOLERANCE = 1e-3  # in probability


def export_onnx(member: Member, path: Path) -> float:
    """Write the file only if onnxruntime agrees with torch, and return their largest difference."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports to its maker by default
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    model = _convert(member)
    for key, value in _metadata(member).items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    rows, columns = member.plan.patch_size
    generator, differences = torch.Generator().manual_seed(0), []
    for batch, *size in ((1, rows, columns), (3, rows + 5, 2 * columns - 3), (2, 37, 53)):
        images = torch.randn(batch, member.plan.in_channels, *size, generator=generator)
        with torch.inference_mode():
            expected = member.network(images).softmax(1)
        found = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]).softmax(1)
        differences.append((found - expected).abs().max())
    difference = float(torch.stack(differences).max())
    if not difference <= _TOLERANCE:
        raise UserError(
            f"This network does not survive export: onnxruntime's probabilities differ from "
            f"torch's by {difference:.2g}. Nothing was written."
        )
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return difference


def _convert(member: Member) -> Any:
    # Sizes that need padding, and all differ, so that the tracer takes none of them for granted.
    rows = max(member.plan.patch_size) + 3
    example = torch.zeros(2, member.plan.in_channels, rows, rows + 2 * member.network.stride + 2)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                member.network,
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch", 2: "rows", 3: "columns"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


def _metadata(member: Member) -> dict[str, str]:
    plan = member.plan
    return {
        "segexp_version": version("segexp"),
        "synthetic": json.dumps(plan.synthetic),
        "classes": json.dumps(["background", *plan.class_names]),
        "label_ids": json.dumps([0, *plan.classes]),
        "plan": plan.model_dump_json(),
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
    if plan.crop:
        steps.append(f"Crop or zero-pad about the centre to {list(plan.crop)} pixels.")
    if plan.context:
        steps.append(
            f"Stack the channels of slices k-{plan.context} to k+{plan.context}, in that order; "
            "the first and last slice stand in beyond the ends."
        )
    if plan.repeat_channels > 1:
        steps.append(f"Repeat the whole stack of channels {plan.repeat_channels} times.")
    if member.network.needs_sliding_window():
        steps.append(f"Predict in half-overlapping tiles of {list(plan.patch_size)} pixels.")
    return steps


def _normalisation(intensity: Intensity) -> str:
    if intensity.method == "zscore":
        return "subtract the volume's mean and divide by its standard deviation"
    if intensity.window_hu:
        return "clip to [{:g}, {:g}] and scale that to [0, 1]".format(*intensity.window_hu)
    return "scale the volume's range to [0, 1]"


def _postprocessing(member: Member) -> list[str]:
    steps = [
        "Take the softmax over axis 1, bring it bilinearly back to the scan's grid, take the "
        "argmax and look it up in label_ids."
    ]
    if member.spec.scoring.keeps_largest_component(member.plan):
        longest = "through the most slices, of those with a fifth of the most voxels or more"
        chosen = longest if member.plan.lone_ventricle else "with the most voxels"
        steps.append(f"Keep the foreground's 6-connected 3D component {chosen}.")
    return steps
