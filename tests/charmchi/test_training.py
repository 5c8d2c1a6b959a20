"""Fixed layers and recorded gradients, through whole runs."""

import pytest
import torch

import segexp
from segexp.cli.compose import configure
from segexp.inference.segmenter import Segmenter
from segexp.models.uniform import UniformConv
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.runs.run import run

SHORT = ("trainer.max_steps=12", "data.batch_size=2")


class Interrupted(Exception):
    pass


def train_in_two_sittings(*overrides):
    def interrupt(step, *_):
        if step == 10:
            raise Interrupted

    job = prepare(configure(*overrides, *SHORT, "trainer.checkpoint_seconds=0"))
    with pytest.raises(Interrupted):
        run(job, interrupt)
    assert job.folder.checkpoint.exists()
    run(job)
    return job.folder


def weights(folder):
    return segexp.load_run(folder.path).network.state_dict()


@pytest.mark.parametrize("optim", ["sgd", "adamw", "muon"])
def test_fixed_layers_survive_weight_decay_and_a_resume(tiny, optim):
    options = ("model.uniform_layers=2", "model.norm=none", "optim.weight_decay=0.5")
    folder = train_in_two_sittings(*tiny, *options, f"optim={optim}", "optim.lr=1e-3")
    layers = segexp.load_run(folder.path).network.modules()
    fixed = [layer for layer in layers if isinstance(layer, UniformConv)]
    assert len(fixed) == 2
    for layer in fixed:
        assert (layer.weight == 1 / (9 * layer.in_channels)).all()
        assert not layer.bias.any()


def test_recording_gradients_changes_no_weight_and_resumes(tiny, monkeypatch):
    logged = []
    monkeypatch.setattr(
        "segexp.training.callbacks.gradients.log_histograms",
        lambda _, sent, step: logged.append(sent),
    )
    options = (*tiny, *SHORT, "model.dropout=0.1", "init.heads=scheme", "logger=csv")
    plain = segexp.fit(*options, "output_dir=plain")
    whole = segexp.fit(*options, "trainer.record_gradients=true", "output_dir=whole")
    (mirror,) = whole.path.rglob("metrics.csv")
    values, histograms = read_table(mirror).ffill().iloc[-1], logged[-1]
    resumed = train_in_two_sittings(*options, "trainer.record_gradients=true")

    torch.testing.assert_close(weights(whole), weights(plain), rtol=0, atol=0)
    assert not plain.gradients.exists()
    recorded = read_table(whole.gradients)
    assert list(recorded["step"].unique()) == list(range(1, 13))
    assert (recorded["gradient_rms"] > 0).all()
    assert recorded["gradient_rms"].is_unique  # each step's own, and not the first one's again
    again = read_table(resumed.gradients)
    assert again[["step", "layer"]].equals(recorded[["step", "layer"]])
    assert list(again["gradient_rms"]) == pytest.approx(list(recorded["gradient_rms"]))
    last = recorded.query("step == 12").set_index("layer")
    assert values["gradients/near_zero_share/L2"] == pytest.approx(
        last.loc["L2", "near_zero_share"]
    )
    assert values["gradients/gradient_to_weight/level_3"] > 0
    assert len(histograms) == len(last)


def test_the_protocol_scores_with_and_without_the_largest_component(small_acdc, monkeypatch):
    def two_blobs(self, image, watch=None, predict=Segmenter.predict_unfiltered):
        labels = 0 * predict(self, image, watch)
        labels[0, :3, :3] = labels[-1, 0, 0] = 1
        return labels

    monkeypatch.setattr(Segmenter, "predict_unfiltered", two_blobs)
    options = ("model=charmchi_shallow", "model.channels=4", "data.crop=64", "logger=none")
    folder = segexp.fit(
        "experiment=charmchi2018", f"data.root={small_acdc}", *options, "trainer.max_steps=2"
    )
    scores = folder.read_summary().scores["val"]
    assert list(scores.per_class) == ["lv"]
    assert set(scores.protocols) == {"pooled", "slicewise", "largest", "largest_slicewise"}
    everything, largest = read_table(folder.cases), read_table(folder.path / "cases-largest.csv")
    assert list(largest["volume_pred_ml"]) == pytest.approx(
        list(0.9 * everything["volume_pred_ml"])
    )
    assert set(read_table(folder.path / "cases-largest_slicewise.csv")) >= {"slices", "hd_px"}
