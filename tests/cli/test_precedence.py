"""The command line beats an experiment and a model preset, which Hydra does not ensure."""

import pytest
import yaml

from segexp.cli.compose import CONF, compose_values

GROUPS = (
    *("data", "model", "init", "downsampling", "upsampling", "skip", "lateral", "stem"),
    *("loss", "optim", "augment", "trainer", "logger"),
)


def options(group):
    return {
        path.stem: yaml.safe_load(path.read_text()) or {} for path in (CONF / group).glob("*.yaml")
    }


def own_values(group, content):
    """What an option's file sets in its group. Model presets are written from the top."""
    values = content.get("model", {}) if group == "model" else content
    return {key: value for key, value in values.items() if "${" not in str(value)}


def as_composed(value):
    """PyYAML reads 1e-3 as text, where Hydra reads a number."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


@pytest.mark.parametrize("experiment", options("experiment"))
def test_every_group_choice_survives_every_experiment(experiment):
    listed = {group: list(options(group).items()) for group in GROUPS}
    for turn in range(max(map(len, listed.values()))):
        chosen = {group: found[turn % len(found)] for group, found in listed.items()}
        overrides = [f"{group}={name}" for group, (name, _) in chosen.items()]
        composed = compose_values("config", [f"experiment={experiment}", *overrides])
        for group, (name, content) in chosen.items():
            for key, value in own_values(group, content).items():
                assert composed[group][key] == as_composed(value), f"{group}={name}: {key}"


@pytest.mark.parametrize("experiment", options("experiment"))
def test_no_experiment_sets_the_steps_that_would_beat_typed_epochs(experiment):
    trainer = compose_values("config", [f"experiment={experiment}", "trainer.max_epochs=2"])[
        "trainer"
    ]
    assert (trainer["max_steps"], trainer["max_epochs"]) == (None, 2)
