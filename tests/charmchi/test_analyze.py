"""`analyze` on small trained runs, some with a fault planted in their weights."""

import re
import shlex
import shutil
from html import unescape
from pathlib import Path

import pytest
import torch

import segexp
from segexp import analyze, train
from segexp.analysis.findings import choose_view, examine
from segexp.analysis.page.wording import advice
from segexp.analysis.subject import open_subject
from segexp.models.build import count_parameters
from segexp.models.uniform import fixable_layers
from segexp.records.folders import RunFolder
from segexp.records.tables import read_table
from segexp.runs.job import Job
from segexp.specs.analyze import AnalyzeSpec
from segexp.studies.planning import Planner

QUICK = AnalyzeSpec(run="", cases=1, batches=1)
EASY = ("data.classes=[lv]", "data.batch_size=8")


def subject_of(run):
    return open_subject(str(run.path), None, "cpu")


def findings_of(subject):
    return examine(subject, choose_view(subject, QUICK), QUICK)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def analysed(trained_run, tmp_path_factory):
    """The folder that `analyze` writes by default, in a copy of the run with a hostile name."""
    run = RunFolder(tmp_path_factory.mktemp("it's here") / "run")
    shutil.copytree(trained_run.path, run.path)
    summary = run.read_summary().model_copy(update={"variant": "<script>$x$"})
    run.summary.write_text(summary.model_dump_json())
    before = contents(run.path)
    assert analyze.main([f"run={run.path}", "batches=2"]) == 0
    assert before.items() <= contents(run.path).items()
    return run.path / "analysis"


def test_the_page_holds_all_that_it_shows(analysed):
    html = (analysed / "analysis.html").read_text()
    pictures = list((analysed / "figures").rglob("*.png"))
    assert re.findall(r'src="(.{14})', html) == ["data:image/png"] * len(pictures)
    assert len(list((analysed / "figures" / "features").iterdir())) == len(
        read_table(analysed / "tables" / "filters.csv")
    )
    assert "<script" not in html
    assert not re.search(r"[ >]nan[ <%]", html)


def test_the_numbers_agree_with_the_run(analysed, trained_run):
    html = (analysed / "analysis.html").read_text()
    assert f"it scores {trained_run.read_summary().scores['val'].mean_dice:.3f}" in html
    weights = segexp.load_run(trained_run.path).network.state_dict()
    counts = read_table(analysed / "tables" / "histograms.csv").groupby("layer")["count"].sum()
    for row in read_table(analysed / "tables" / "gradients.csv").to_dict("records"):
        weight = weights[f"{row['name']}.weight"]
        assert row["weight_rms"] == pytest.approx(float(weight.square().mean().sqrt()))
        assert counts[row["layer"]] == 2 * weight.numel()
    assert "in use" in set(read_table(analysed / "tables" / "levels.csv")["verdict"])


def test_the_savings_are_those_of_the_slimmer_network(analysed, trained_run):
    run = segexp.load_run(trained_run.path)
    saved = read_table(analysed / "tables" / "candidates.csv").set_index("candidate")
    for key, value in (("depth", 2), ("uniform_layers", 2)):
        model = run.spec.model.model_copy(update={key: value})
        slimmer = segexp.UNet(run.plan.in_channels, 4, run.spec.model_copy(update={"model": model}))
        counts = [count_parameters(network)["trainable"] for network in (run.network, slimmer)]
        assert saved.loc[f"model.{key}={value}", "parameters_saved"] == counts[0] - counts[1]
        assert 0 < saved.loc[f"model.{key}={value}", "flops_saved_share"] < 1


def test_the_command_is_a_study_whose_baseline_is_the_run(analysed, trained_run, monkeypatch):
    planned, plan = [], Planner.job
    monkeypatch.setattr(Planner, "job", lambda *given: planned.append(plan(*given)) or planned[-1])
    command = re.search("<pre>(.*)</pre>", (analysed / "analysis.html").read_text())[1]
    assert train.main([*shlex.split(unescape(command))[2:], "--dry-run"]) == 0
    baseline = planned[0]
    assert baseline.folder.path.name == trained_run.path.name
    assert any(job.spec.model != baseline.spec.model for job in planned)


def test_the_network_in_memory_is_left_as_it_was(trained_run):
    subject = subject_of(trained_run)
    network = subject.segmenter.network
    before = {name: value.clone() for name, value in network.state_dict().items()}
    findings_of(subject)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert all(parameter.grad is None for parameter in network.parameters())
    for module in network.modules():
        assert not (module.training or module._forward_hooks or module._forward_pre_hooks)


def test_a_disconnected_level_is_found_dead(tiny, tmp_path, monkeypatch):
    def disconnected(job, build=Job.build_network):
        network = build(job)
        for parameter in network.decoder[0].up.parameters():
            parameter.requires_grad_(False).zero_()
        return network

    monkeypatch.setattr(Job, "build_network", disconnected)
    run = segexp.fit(*tiny, "trainer.max_steps=100", *EASY, f"output_dir={tmp_path}")
    found = findings_of(subject_of(run))
    assert found.level_verdicts == {2: "in use", 3: "dead"}
    assert found.ablation.levels[3].dice == 0
    for layer, flow in found.gradients.flows.items():
        assert (flow.near_zero == flow.count) == (layer.level == 3)
    assert advice(found).startswith("Worth trying: model.depth=2 (")


def test_making_a_uniform_layer_uniform_costs_nothing(tiny, tmp_path):
    options = ("model.uniform_layers=1", *EASY, "trainer.max_steps=100")
    fixed = subject_of(segexp.fit(*tiny, *options, f"output_dir={tmp_path}"))
    # The same weights in a network that does not know that they are uniform.
    segmenter = fixed.segmenter
    model = segmenter.spec.model.model_copy(update={"uniform_layers": 0})
    segmenter.spec = segmenter.spec.model_copy(update={"model": model})
    name, layer = next(iter(fixable_layers(segmenter.network.encoder).items()))
    dense = torch.nn.Conv2d(layer.in_channels, layer.out_channels, 3, padding=1, bias=False)
    dense.load_state_dict(layer.state_dict())
    segmenter.network.encoder.set_submodule(name, dense)

    found = findings_of(fixed)
    planted = next(layer for layer in fixed.layers if layer.module is dense)
    assert found.ablation.layers[planted].dice == pytest.approx(0, abs=1e-3)
    assert found.ablation.fixed[1].dice == pytest.approx(0, abs=1e-3)
    assert found.suggestion.fixed[0].reasons == ["costs no Dice", "is nearly uniform already"]
    assert "model.uniform_layers=" in advice(found)


def test_a_network_that_ignores_the_image_gets_no_verdicts(trained_run):
    subject = subject_of(trained_run)
    subject.segmenter.network.head.conv.weight.data.zero_()
    found = findings_of(subject)
    assert all(loss.dice == 0 for loss in found.ablation.levels.values())
    assert found.level_verdicts == {}
    assert advice(found).startswith("No suggestion. This run has learned too little")


def test_a_reference_network_that_learned_nothing_gets_a_reduced_page(tiny, capsys):
    options = [option for option in tiny if not option.startswith("optim")]
    run = segexp.fit(*options, "model=dynunet", "data.fold=all", "trainer.max_steps=1")
    assert analyze.main([f"run={run.path.parent}", "cases=1", "batches=1"]) == 0
    assert "No suggestion. The depth and layers of dynunet" in capsys.readouterr().out
    assert "Dice is on training cases" in (run.path / "analysis" / "analysis.html").read_text()
    assert list(read_table(run.path / "analysis" / "tables" / "levels.csv")["level"]) == [1, 2, 3]


FOREIGN = """
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

class Pixelwise(nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, images):
        return super().forward(images.movedim(1, -1)).movedim(-1, 1)

def pointwise(in_channels, out_channels):
    return nn.Conv2d(in_channels, out_channels, 1)

class OneSize(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first = nn.Conv2d(in_channels, 4, (3, 5), padding=(1, 2))
        self.across, self.unused = nn.Linear(48, 48), nn.Conv2d(4, 4, 3)
        self.last = weight_norm(nn.Conv2d(4, out_channels, 3, padding=1))

    def forward(self, images):
        return {"out": self.last(self.across(self.first(images)))}
"""


@pytest.mark.parametrize(
    ("name", "words", "layers"),
    [
        ("Pixelwise", "has no convolution with plain weights", 0),
        ("pointwise", "filters and feature maps do not apply", 0),
        ("OneSize", "Only convolutions are analysed", 1),
    ],
)
def test_a_foreign_network_is_told_what_does_not_apply(
    tiny, trained_run, name, words, layers, capsys, monkeypatch
):
    Path("analysed_networks.py").write_text(FOREIGN)
    monkeypatch.syspath_prepend(Path.cwd())
    options = [option for option in tiny if not option.startswith("model")]
    run = segexp.fit(*options, f"model=analysed_networks:{name}", "trainer.max_steps=2")
    beside = [f"other={trained_run.path}"] * (name == "Pixelwise")
    assert analyze.main([f"run={run.path}", "output=out", "cases=1", "batches=1", *beside]) == 0
    out = capsys.readouterr().out
    assert words in out
    assert "No suggestion" in out
    assert len(list(Path("out/figures/features").glob("*[!b].png"))) == layers


def test_two_runs_that_differ_in_depth_and_classes(trained_run, tiny, small_acdc, tmp_path, capsys):
    moved = shutil.copytree(small_acdc, tmp_path / "data")
    options = ("model.depth=2", *EASY, "trainer.record_gradients=true")
    other = segexp.fit(*tiny, *options, f"data.root={moved}", "trainer.max_steps=60")
    moved = moved.rename(tmp_path / "moved")
    arguments = [f"run={trained_run.path}", f"other={other.path}", "output=out", "batches=1"]
    assert analyze.main(arguments) == 2
    assert "Give data.root=" in capsys.readouterr().err

    assert analyze.main([*arguments, f"data.root={moved}", "cases=99", "slice=0"]) == 0
    cases = read_table(Path("out/tables/disagreement_by_case.csv")).set_index("case")
    for run, column in ((trained_run, "dice_a"), (other, "dice_b")):
        scored = read_table(run.cases).query("split == 'val' and `class` == 'lv'").set_index("case")
        assert cases[column].to_dict() == pytest.approx(scored["dice"].to_dict())
    html = Path("out/analysis.html").read_text()
    captions = re.findall(r"<figcaption>Run (.): L\d+, (\w+ level \d)", html)
    assert captions[:2] == [("A", "encoder level 1"), ("B", "encoder level 1")]
    assert ("A", "encoder level 3") in captions
    assert ("B", "encoder level 3") not in captions
    for name in ("differences", "failures", "recorded-b"):
        assert Path(f"out/figures/{name}.png").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("case=nobody", "no case 'nobody'"),
        ("slice=400", "has slices 0 to"),
        ("other=nowhere", "not a run folder"),
        ("cases=0", "cases='0'"),
        ("output=file/below", "Cannot write"),
        ("data.root=relabelled", "does not hold the cases"),
    ],
)
def test_mistakes(trained_run, small_acdc, option, message, capsys):
    Path("file").touch()
    if option == "data.root=relabelled":
        shutil.copytree(small_acdc, "relabelled")
        for path in Path("relabelled/training").glob("patient*"):
            first, second = sorted(path.glob("*_gt.nii.gz"))
            shutil.copy(second, first)
    assert analyze.main([f"run={trained_run.path}", "output=out", option]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
