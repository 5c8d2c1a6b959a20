"""What a newcomer types, having just trained a study."""

from pathlib import Path

import pytest
from reporting.generated_study import GeneratedStudy, Variant

from segexp import UserError
from segexp.__main__ import main
from segexp.inference.ensemble import find_runs


@pytest.fixture
def study():
    study = GeneratedStudy(Path("outputs/mine"))
    study.sweep({"block=plain": Variant(), "block=my_block:Gated": Variant()}, seeds=2)


@pytest.mark.usefixtures("study")
def test_a_study_goes_by_its_name():
    assert main(["report", "study=mine"]) == 0
    assert Path("outputs/mine/report/report.html").is_file()


@pytest.mark.usefixtures("study")
def test_a_variant_goes_by_its_name_and_a_study_lists_its_variants():
    runs = find_runs(["outputs/mine/block=my_block:Gated"])
    assert [run.parent.name for run in runs] == ["block=my_block@Gated"] * 2
    with pytest.raises(UserError, match="variants: block=my_block@Gated, block=plain"):
        find_runs(["outputs/mine"])


def test_a_file_name_for_a_module_is_explained(tiny, capsys):
    assert main(["train", *tiny, "block=my_block.py:Gated"]) == 2
    assert "without .py" in capsys.readouterr().err
