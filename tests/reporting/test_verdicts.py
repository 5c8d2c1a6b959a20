"""From study folders to verdicts, without drawing anything."""

import pytest
from reporting.generated_study import GeneratedStudy, Variant, examined, verdicts_of

from segexp import UserError
from segexp.records.folders import run_folders
from segexp.records.formats import PixelScores
from segexp.records.tables import read_table, write_table
from segexp.reporting.outcomes import learned_nothing
from segexp.reporting.paper.results import main_table
from segexp.reporting.scores import DICE
from segexp.reporting.sections.answer import finding, scope
from segexp.reporting.sections.caveats import caveats
from segexp.reporting.sections.verdicts import verdict_table


@pytest.fixture
def study(tmp_path):
    return GeneratedStudy(tmp_path / "study")


def test_the_answer_states_verdicts_data_and_budget(study):
    study.sweep({"up": Variant(0.03), "base": Variant(), "same": Variant()}, 4, 2, baseline="base")
    found = examined(study)
    dice = found.scores.over_seeds(DICE)["mean"]
    assert found.verdicts["difference"][0] == pytest.approx(dice["up"] - dice["base"])
    assert finding(found).startswith("Against base, up is better by 0.0")
    assert finding(found).endswith("same is equivalent within 0.01 Dice.")
    for fact in (
        "synthetic phantom",
        "20 validation patients in 2 folds",
        "4 seeds",
        "1,000 steps",
    ):
        assert fact in scope(found)


def test_options_choose_the_baseline_margin_and_metric(study):
    study.sweep({"a": Variant(), "b": Variant(0.05)}, margin=0.1)
    assert verdicts_of(study) == {"b": "equivalent"}
    assert verdicts_of(study, margin=0.01, baseline="b") == {"a": "worse"}
    found = examined(study, metric="hd95_mm")
    [row] = found.verdicts.itertuples()
    assert (row.verdict, found.question.margin) == ("better", 1)
    assert row.difference == pytest.approx(-2, abs=0.2)
    with pytest.raises(UserError, match="Unknown baseline 'c'"):
        examined(study, baseline="c")


def test_failed_runs_count_and_survivors_stand_beside(study):
    failing = Variant(0.03, outcomes={0: "diverged", 1: "collapsed"})
    study.sweep({"a": Variant(), "b": failing, "c": Variant()}, seeds=5)
    found = examined(study)
    b, survivors, c = found.rows
    assert b["difference"] == pytest.approx((0 + 0.05 + 3 * 0.90) / 5 - 0.87, abs=0.005)
    assert (b["verdict"], b["seeds"], c["runs"]) == ("inconclusive", 5, "all")
    assert (survivors["runs"], survivors["verdict"], survivors["seeds"]) == (
        "survivors",
        "better",
        3,
    )
    assert found.scores.over_seeds(DICE)["mean"]["b"] == pytest.approx(b["mean"])
    assert "1 diverged and 1 collapsed" in " ".join(caveats(found))
    assert verdicts_of(study, metric="hd95_mm") == {"b": "no verdict", "c": "equivalent"}


def test_wild_seeds_give_no_amounts_beyond_the_scale_of_dice(study):
    study.sweep({"a": Variant(outcomes={0: "diverged"}), "b": Variant()}, seeds=2)
    (row, *_) = verdict_table(examined(study)).rows
    assert row["95% interval"] == "\N{MINUS SIGN}1.000 to +1.000"
    assert (row["Verdict"], row["Detectable"]) == ("inconclusive", "nothing")
    assert "many more seeds" in row["Note"]


def test_an_unfinished_sweep_lists_what_is_absent(study):
    never = Variant(outcomes=dict.fromkeys(range(3), "missing"))
    study.sweep({"a": Variant(), "b": Variant(-0.1, outcomes={2: "crashed"}), "c": never})
    study.run("a", Variant(-0.5), seed=0, key="bbbb")
    study.run("a", Variant(-0.5), seed=7)
    found = examined(study)
    assert [(run.variant, run.state) for run in found.scores.absent] == [
        ("b", "crashed or running"),
        *[("c", "missing")] * 3,
        ("a", "superseded"),
        ("a", "not in the sweep"),
    ]
    assert list(found.verdicts["verdict"]) == ["worse", "no verdict"]
    assert "1 run crashed or running, 3 runs missing" in " ".join(caveats(found))


def test_without_a_plan_the_newest_folder_counts_and_the_first_variant_is_the_baseline(study):
    study.sweep({"z/old": Variant(), "b": Variant(-0.1)}, planned=False)
    for seed in range(3):
        study.run("b", Variant(0.05), seed, key="0000")
    study.run("z/old", Variant(outcomes={5: "crashed"}), 5)
    found = examined(study)
    assert (found.question.baseline, found.verdicts["verdict"].item()) == ("z/old", "better")
    absent = sorted((run.variant, run.state) for run in found.scores.absent)
    assert absent == [*[("b", "superseded")] * 3, ("z/old", "crashed or running")]


def test_test_scores_are_used_only_when_asked_for(study):
    study.sweep({"a": Variant(), "b": Variant(0.05)}, folds=2, planned=False)
    with pytest.raises(UserError, match="test=true"):
        examined(study, split="test")
    study.splits = ("val", "test")
    for name in "ab":
        study.run(name, Variant(), seed=8)
        study.run(name, Variant(), seed=9)
    assert examined(study).verdicts["patients"].item() == 20
    found = examined(study, split="test")
    assert (found.verdicts["patients"].item(), found.verdicts["seeds"].item()) == (10, 2)
    assert "12 runs not scored on this split" in " ".join(caveats(found))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"truth_digests": {"val": "other"}}}, "different patients or labels"),
        ({"data": {"classes": ["lv"]}}, "different classes"),
        ({"data": {"split": "overfit"}}, "overfit"),
        ({"protocol": "Per slice."}, "different protocols"),
        ({"format_version": 99}, "format version 99"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(study, changes, message):
    study.run("a", Variant(), 0)
    study.run("b", Variant(), 0, **changes)
    with pytest.raises(UserError, match=message):
        examined(study)


def test_a_folder_without_runs_is_refused(study):
    with pytest.raises(UserError, match="not a folder"):
        examined(study)
    study.run("a", Variant(outcomes={0: "crashed"}), 0)
    with pytest.raises(UserError, match="no finished run"):
        examined(study)


def test_unknown_spacing_is_explained(study):
    study.spacing_known = False
    study.sweep({"a": Variant(), "b": Variant()})
    assert "voxel spacing" in " ".join(caveats(examined(study)))
    with pytest.raises(UserError, match="needs millimetres"):
        examined(study, metric="hd95_mm")


def test_unequal_costs_and_mixed_repeats_are_flagged(study):
    study.sweep({"a": Variant(), "b": Variant(parameters=850_000)}, planned=False)
    assert caveats(examined(study))[1:] == []
    study.run("c", Variant(parameters=3_200_000), 0)
    study.run("b", Variant(parameters=850_000), 3, steps=50)
    mixed, cost = caveats(examined(study))[1:]
    assert mixed.startswith("Runs of b differ in steps")
    assert "c has 4 times the baseline's parameters" in cost


def test_means_over_different_folds_are_flagged(study):
    study.sweep({"a": Variant(), "b": Variant()}, planned=False)
    study.run("a", Variant(-0.4), seed=0, fold=1)
    assert verdicts_of(study) == {"b": "equivalent"}
    assert "over different patients" in caveats(examined(study))[1]


def test_the_spread_over_seeds_leaves_out_differences_between_folds(study):
    for fold, seed, effect in [(0, 0, 0), (0, 1, 0), (0, 2, 0), (1, 0, -0.4), (1, 1, -0.4)]:
        study.run("a", Variant(effect), seed, fold)
    mean, sd = examined(study).scores.over_seeds(DICE).loc["a"]
    assert mean == pytest.approx(0.67, abs=0.01)
    assert sd < 0.005


def test_variants_on_different_folds_get_no_verdict(study):
    study.run("a", Variant(), 0)
    study.run("b", Variant(), 0, fold=1)
    assert "no verdict on b (no finished runs on the same patients)" in finding(examined(study))


def test_networks_that_learned_nothing_are_not_called_equivalent(study):
    study.sweep({"a": Variant(-0.88), "b": Variant(-0.88), "c": Variant()})
    outcomes = [learned_nothing(run.read_summary()) for run in run_folders(study.path)]
    assert outcomes == [True] * 6 + [False] * 3
    found = examined(study)
    assert list(found.verdicts["verdict"]) == ["no verdict", "better"]
    assert "no verdict on b (neither side learned anything)" in finding(found)
    assert "Of 9 runs, 6 learned nothing." in " ".join(caveats(found))
    assert set(found.by_class["variant"]) == {"c"}


def test_a_false_alarm_on_empty_references_is_not_learning_nothing(study):
    summary = study.run("a", Variant(-0.88), 0).read_summary()
    pixel = PixelScores(accuracy=1, auc=None, average_precision=None, confusion=[[99, 1], [0, 0]])
    summary.scores["val"].pixel = pixel
    assert not learned_nothing(summary)


def test_distances_of_pictures_are_in_pixels(study):
    study.sweep({"a": Variant(), "b": Variant(0.05)})
    for run in run_folders(study.path):
        cases = read_table(run.cases).rename(columns=lambda name: name.replace("_mm", "_px"))
        write_table(run.cases, cases.to_dict("records"))
    found = examined(study, metric="hd95_px")
    assert found.verdicts["difference"].item() == pytest.approx(-2, abs=0.2)
    assert "px HD95" in finding(found)
    assert "HD95 (px)" in main_table(found).headings
    assert not [warning for warning in caveats(found) if "spacing" in warning]
    with pytest.raises(UserError, match=r"in pixels\. Use metric=hd95_px"):
        examined(study, metric="hd95_mm")


def test_times_from_different_hardware_are_not_to_be_compared(study):
    study.sweep({"a": Variant(), "b": Variant(summary={"hardware": "H100, bf16"})})
    assert "different hardware (H100, bf16; no hardware)" in " ".join(caveats(examined(study)))
