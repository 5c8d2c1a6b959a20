from pathlib import Path

import pytest

from segexp.errors import UserError
from segexp.files import bundled
from segexp.studies.grid import expand

OWN = """\
question: Does größe matter?
axes:
  skip: [none, repeat]
  size:
    small: {model: {depth: 2, channels: [4, 8]}}
    large: {model.depth: 3}
baseline: {skip: repeat, size: large}
seeds: [3, 4]
folds: [1]
fixed:
  optim.lr: 1e-3
  trainer: {max_steps: 7}
"""


def baseline(grid):
    return grid.baseline_among({name: variant.axes for name, variant in grid.variants.items()})


def lines(grid, name):
    return set(grid.variants[name].overrides.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("place", "name"), [("own.yaml", "own"), ("sweeps/own.yml", "own"), ("a/own.yaml",) * 2]
)
def test_a_users_file_is_read_from_their_folder_as_windows_saves_it(place, name, encoding):
    Path(place).parent.mkdir(exist_ok=True)
    Path(place).write_text(OWN, encoding=encoding, newline="\r\n")
    grid = expand([name], [])
    assert (grid.label, grid.seeds, grid.folds) == ("own", [3, 4], [1])
    assert grid.sweep.question == "Does größe matter?"
    assert len(grid.variants) == 4
    assert baseline(grid) == "skip=repeat,size=large"
    assert lines(grid, "skip=none,size=small") == {
        *("skip=none", "model.depth=2", "model.channels=[4,8]"),
        *("optim.lr=1e-3", "trainer.max_steps=7"),
    }


def test_the_command_line_beats_the_file():
    Path("own.yaml").write_text(OWN)
    typed = ["seed=range(2)", "data.fold=all", "skip=zero_pad", "optim.lr=0.5", "model.depth=4,5"]
    grid = expand(["own"], typed)
    assert (grid.seeds, grid.folds) == ([0, 1], ["all"])
    assert lines(grid, "skip=zero_pad,size=large,model.depth=5") == {
        *("skip=zero_pad", "model.depth=5", "optim.lr=0.5", "trainer.max_steps=7")
    }
    assert grid.label == "own+model.depth-optim.lr=0.5"


def test_seeds_folds_and_plumbing_do_not_rename_a_study():
    plain = expand([], ["skip=none,repeat"])
    more = expand([], ["skip=none,repeat", "seed=0,1,1", "data.fold=2", "test=true", "logger=none"])
    assert (more.label, list(more.variants)) == (plain.label, list(plain.variants))
    assert more.seeds == [0, 1]


def test_rates_cross_with_a_file_or_with_a_typed_axis():
    files, typed = expand(["skip", "lr"], []), expand(["lr"], ["skip=none,repeat"])
    assert (len(files.variants), len(typed.variants)) == (20, 10)
    assert baseline(files) == "skip=none,optim.lr_factor=1"
    assert baseline(typed) == "optim.lr_factor=1,skip=none"
    assert list(expand(["lr"], ["optim.lr=0.1,0.2"]).variants) == ["optim.lr=0.1", "optim.lr=0.2"]


def test_weights_add_the_pretrained_row_and_touch_no_other():
    plain = expand(["init"], [])
    grid = expand(["init"], ["init.weights='a/epoch001.safetensors'", "init.freeze=true"])
    *scratch, pretrained = grid.variants
    assert {name: grid.variants[name] for name in scratch} == plain.variants
    assert pretrained == "init=pretrained,init.weights=epoch001,init.freeze=true"
    assert grid.label == plain.label


def test_pretraining_length_tries_every_kept_encoder():
    Path("my run,1/encoders").mkdir(parents=True)
    for epoch in ("010", "002"):
        Path(f"my run,1/encoders/epoch{epoch}.safetensors").touch()
    grid = expand(["pretraining_length"], ["init.weights='my run,1'"])
    assert [variant.axes.get("init.weights") for variant in grid.variants.values()] == [
        *(None, "epoch002", "epoch010")
    ]
    with pytest.raises(UserError, match=r"needs init\.weights"):
        expand(["pretraining_length"], [])


def test_files_of_one_name_stay_apart():
    assert len(expand([], ["init=pretrained", "init.weights='a/last','b/last'"]).variants) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [0]", "Did you mean 'seeds'"),
        ("", "has the keys"),
        ("axes: {skip: []}", "axes.skip"),
        ("axes: {skip: none}", "axes.skip"),
        ("axes: {skip: [none]}\nbaseline: {skip: repeat}", "Unknown baseline skip 'repeat'"),
        ("axes: {skip: [none]}\nbaseline: {stem: conv}", "Unknown baseline axis 'stem'"),
        ("axes: {skip: [none]}\nfixed: {skip: none}", "both fixed and an axis"),
        ("axes: [", "not valid YAML"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"bad\.yaml.*{message}"):
        expand(["bad"], [])


@pytest.mark.parametrize(
    ("files", "typed", "message"),
    [
        (["skp"], [], "Did you mean 'skip'"),
        ([], ["seed=range(1000000000)"], "more than 10,000 runs"),
        ([], ["optim.lr=interval(0,1)"], "hydra/sweeper=search"),
    ],
)
def test_mistakes_on_the_command_line(files, typed, message):
    with pytest.raises(UserError, match=message):
        expand(files, typed)


@pytest.mark.parametrize("path", sorted(bundled("sweeps").glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_sweeps_ask_a_question_with_enough_seeds(path):
    Path("run/encoders").mkdir(parents=True)
    Path("run/encoders/epoch001.safetensors").touch()
    grid = expand([path.stem], ["init.weights=run"] * (path.stem == "pretraining_length"))
    assert grid.sweep.question.endswith("?")
    assert baseline(grid) in grid.variants
    assert min(len(grid.seeds), len(grid.variants)) >= 2


def test_a_sweep_files_keys_may_be_capitalised():
    Path("mine.yaml").write_text("Axes:\n  skip: [none, repeat]\nSEEDS: [3, 4]\n")
    grid = expand(["mine"], [])
    assert (list(grid.variants), grid.seeds) == (["skip=none", "skip=repeat"], [3, 4])
