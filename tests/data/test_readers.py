import pytest
from data.generated_scans import opened, refusal, write_plain

from segexp.data.readers.base import Case, NamedSplit, Reader


class Stated(Reader):
    slice_axis = "coronal"

    def find_cases(self):
        self.label_names, self.default_classes = {1: "one", 2: "two"}, ["two"]
        self.named_splits = {"mine": NamedSplit([*"abc"], [["c"]])}
        self.default_split, self.default_steps = "mine", 7
        paths = self.root.glob("images/*")
        return [Case(p.name[0], p.name[0], (p,), self.root / "labels" / p.name) for p in paths]


class WithPlanFacts(Stated):
    def find_cases(self):
        self.plan_facts["cardiac"] = True


class WithPostInit(Stated):
    def __post_init__(self):
        self.window_hu = (0, 1)


def test_what_a_reader_states_is_frozen_in_its_description(tmp_path):
    dataset = opened(write_plain(tmp_path), f"{__name__}:Stated")
    dataset.reader.default_classes = ["one"]
    assert (dataset.plan.class_names, dataset.plan.slice_axis) == (["two"], "coronal")
    assert (dataset.split.patients["val"], dataset.description.default_steps) == (["c"], 7)


@pytest.mark.parametrize("name", ["WithPlanFacts", "WithPostInit"])
def test_facts_that_would_go_unread_are_refused(tmp_path, name):
    assert "State facts as attributes" in refusal(write_plain(tmp_path), f"{__name__}:{name}")
