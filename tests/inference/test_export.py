import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax

import segexp
from segexp import export
from segexp.data.grid import Grid, neighbours
from segexp.inference import export as exporting

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def test_the_file_reproduces_a_prediction_and_a_wrong_one_is_not_written(
    trained_run, scan, capfd, monkeypatch
):
    assert export.main([f"run={trained_run.path}", "output=models/net.onnx"]) == 0
    out, errors = capfd.readouterr()
    assert (out.count("\n"), errors) == (1, "")
    (path,) = Path("models").glob("*.onnx*")
    assert str(Path(segexp.__file__).parent).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape[2:] == ["rows", "columns"]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["background", "rv", "myo", "lv"]
    assert "Resample each slice to 3 mm" in metadata["preprocessing"]

    segmenter = segexp.load_run(trained_run.path)
    (image,), context = segmenter.read([scan]), json.loads(metadata["plan"])["context"]
    grid = Grid.of(image, segmenter.plan)
    slices = grid.images(image, segmenter.plan)
    stacks = slices[neighbours(np.arange(len(slices)), len(slices), context)].flatten(1, 2)
    (logits,) = session.run(["logits"], {"images": stacks.numpy()})
    labels = grid.native_labels(torch.from_numpy(softmax(logits, axis=1))).numpy()
    assert labels.any()
    assert np.mean(labels == segmenter.predict_unfiltered(image)) > 0.998

    wrong = onnx.load(path)
    del wrong.metadata_props[:]
    kernel = next(tensor for tensor in wrong.graph.initializer if len(tensor.dims) == 4)
    kernel.raw_data = bytes(len(kernel.raw_data))
    monkeypatch.setattr(exporting, "_convert", lambda *_: wrong)
    assert export.main([f"run={trained_run.path}", "output=wrong.onnx"]) != 0
    assert "does not survive export" in capfd.readouterr().err
    assert not Path("wrong.onnx").exists()


def test_the_output_cannot_be_a_runs_own_file(trained_run, capsys):
    assert export.main([f"run={trained_run.path}", f"output={trained_run.checkpoint}"]) != 0
    assert ".onnx" in capsys.readouterr().err
