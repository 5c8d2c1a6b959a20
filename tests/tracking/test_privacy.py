"""The filter by itself. test_loggers.py searches whole records."""

import json
import random
import typing

import pandas as pd
import pytest
from pydantic import BaseModel

from segexp.specs.naming import axes_of, variant_name
from segexp.specs.pretrain import MaskedSpec, PretrainSpec
from segexp.specs.train import TrainSpec
from segexp.tracking.privacy import PrivacyFilter, is_private

SECRET = "Mustermann"
PRIVATE = (
    *("data.patient_pattern", "data.options", "data.options.skip", "data.split", "init.weights"),
    *("data.images", "data.labels", "loss.options.table", "model.options", "skip.options.a.b"),
)
# Free text that names a study, a class or a piece of code, and is sent.
LABELS = {"study", "variant", "axes", "logger.project", "logger.entity"}
LABELS |= {"data.classes", "data.class_order", "model.architecture", "model.encoder"}


@pytest.fixture
def privacy(tmp_path):
    return PrivacyFilter(tmp_path, [{"name": "folder", "root": f"/scans/{SECRET}_2019"}])


def text_fields(kind, prefix=""):
    def parts(annotation):
        inner = (
            () if typing.get_origin(annotation) is typing.Literal else typing.get_args(annotation)
        )
        return [annotation, *(part for one in inner for part in parts(one))]

    for name, field in kind.model_fields.items():
        found = parts(field.annotation)
        for inner in (p for p in found if isinstance(p, type) and issubclass(p, BaseModel)):
            yield from text_fields(inner, f"{prefix}{name}.")
        if str in found or typing.Any in found:
            yield f"{prefix}{name}"


def test_every_option_that_takes_free_text_is_private_or_a_known_label():
    fields = {*text_fields(TrainSpec), *text_fields(PretrainSpec), *text_fields(MaskedSpec)}
    sent = {key for key in fields if not is_private(key, SECRET) and not key.endswith(".name")}
    assert "data.root" in fields
    assert sent <= LABELS


@pytest.mark.parametrize("seed", range(20))
def test_no_command_line_gets_a_private_value_into_a_name_or_an_axis(seed, privacy):
    rng = random.Random(seed)
    for _ in range(50):
        noise = ["", ",", "=", ",a=", "(", "{x:", "-", " ", "\n", "é", "[", "/"]
        value = "".join([*rng.choices(noise, k=2), SECRET, *rng.choices(noise, k=2), SECRET])
        overrides = [f"{rng.choice(PRIVATE)}={value}", "model.depth=3", "skip=repeat"]
        axes = axes_of(rng.sample(overrides, 3))
        name = variant_name(axes)
        config = {"study": f"{SECRET}_2019-init-{name}", "variant": name, "axes": axes}
        assert SECRET not in json.dumps(privacy.config(config))
        assert not privacy.allows(f"{name} is worse than the baseline.")


def test_ordinary_names_and_numbers_pass_unchanged(privacy):
    for name in (
        "acdc-init-data.split=ssl4mis,optim.lr=1e-05",
        "init=pretrained,init.weights=epoch005",
        "loss.name=my.losses:Tversky,loss.options.alpha=0.3,model.options.channels=[16,32]",
    ):
        assert privacy.name(name) == name
    options = {"alpha": 0.3, "soft": True, "channels": [16, 32], "table": "x.csv", "by": {"a": 1}}
    config = {"callbacks": [{"name": "a:B", "options": options}], "data": {"options": {"id": 7}}}
    assert privacy.config(config) == {
        "callbacks": [
            {"name": "a:B", "options": {"alpha": 0.3, "soft": True, "channels": [16, 32]}}
        ],
        "data": {"options": {}},
    }


def test_pseudonyms_are_stable_distinct_and_a_studys_own(privacy, tmp_path_factory):
    first, second = (privacy.name(f"data.patient_pattern={name}") for name in "ab")
    assert first != second
    assert PrivacyFilter(privacy.study).name("data.patient_pattern=a") == first
    assert PrivacyFilter(tmp_path_factory.mktemp("x")).name("data.patient_pattern=a") != first


def test_long_names_are_shortened_and_stay_distinct(privacy):
    names = {privacy.name("x" * 130 + last) for last in "ab"}
    assert [len(name) for name in names] == [128, 128]
    assert privacy.name("x" * 128) == "x" * 128


def test_no_datasets_folder_is_in_a_name_a_table_or_an_answer(tmp_path):
    (tmp_path / f"{SECRET} 2").mkdir()
    (tmp_path / "data").symlink_to(tmp_path / f"{SECRET} 2")
    roots = [tmp_path / "data", f"/home/erika/{SECRET}"]
    privacy = PrivacyFilter(tmp_path, [{"name": "folder", "root": str(root)} for root in roots])
    names = [f"{SECRET} 2-init", f"mine-{SECRET}", f"/home/erika/{SECRET}-init", SECRET]
    sent = privacy.table(pd.DataFrame({"dataset": names}))["dataset"]
    assert sent.nunique() == 4
    assert not sent.str.contains(f"{SECRET}|erika").any()
    assert not privacy.allows(f"It is better on {SECRET}.")
    assert privacy.allows("data.context=1 is better by 0.02.")
