"""From study folders to verdicts, without drawing anything."""

import pytest
from reporting.generated_study import GeneratedStudy, Variant

from segexp import UserError
from segexp.records.folders import run_folders
from segexp.records.tables import read_table, write_table
from segexp.reporting.caveats import caveats
from segexp.reporting.scores import load_scores
from segexp.reporting.study import load_study
from segexp.reporting.verdicts import finding, reach_verdicts, scope, verdict_table
from segexp.specs.report import ReportSpec


@pytest.fixture
def study(tmp_path):
    return GeneratedStudy(tmp_path / "study")


def judge(study, **options):
    spec = ReportSpec(study=str(study.path), **options)
    scores = load_scores(load_study(study.path), spec.split)
    return scores, reach_verdicts(scores, spec)


def verdicts_of(study, **options):
    return judge(study, **options)[1].all_runs.set_index("variant")["verdict"].to_dict()


def test_the_answer_states_verdicts_data_and_budget(study):
    study.sweep({"up": Variant(0.03), "base": Variant(), "same": Variant()}, 4, 2, baseline="base")
    scores, verdicts = judge(study)
    dice = scores.runs.groupby("variant")["dice"].mean()
    assert verdicts.all_runs["difference"][0] == pytest.approx(dice["up"] - dice["base"])
    assert finding(verdicts, scores).startswith("Against base, up is better by 0.0")
    assert finding(verdicts, scores).endswith("same is equivalent within 0.01 Dice.")
    for fact in (
        "synthetic phantom",
        "20 validation patients in 2 folds",
        "4 seeds",
        "1,000 steps",
    ):
        assert fact in scope(scores)


def test_options_choose_the_baseline_margin_and_metric(study):
    study.sweep({"a": Variant(), "b": Variant(0.05)}, margin=0.1)
    assert verdicts_of(study) == {"b": "equivalent"}
    assert verdicts_of(study, margin=0.01, baseline="b") == {"a": "worse"}
    _, verdicts = judge(study, metric="hd95_mm")
    [row] = verdicts.all_runs.itertuples()
    assert (row.verdict, verdicts.margin) == ("better", 1)
    assert row.difference == pytest.approx(-2, abs=0.2)
    with pytest.raises(UserError, match="Unknown baseline 'c'"):
        judge(study, baseline="c")


def test_failed_runs_count_and_survivors_stand_beside(study):
    failing = Variant(0.03, outcomes={0: "diverged", 1: "collapsed"})
    study.sweep({"a": Variant(), "b": failing, "c": Variant()}, seeds=5)
    scores, verdicts = judge(study)
    b, survivors, c = verdicts.rows()
    assert b["difference"] == pytest.approx((0 + 0.05 + 3 * 0.90) / 5 - 0.87, abs=0.005)
    assert (b["verdict"], b["seeds"], c["runs"]) == ("inconclusive", 5, "all")
    assert (survivors["runs"], survivors["verdict"], survivors["seeds"]) == (
        "survivors",
        "better",
        3,
    )
    assert scores.over_seeds("dice")["mean"]["b"] == pytest.approx(b["mean"])
    assert "1 diverged and 1 collapsed" in " ".join(caveats(scores, verdicts))
    assert verdicts_of(study, metric="hd95_mm") == {"b": "no verdict", "c": "equivalent"}


def test_wild_seeds_give_no_amounts_beyond_the_scale_of_dice(study):
    study.sweep({"a": Variant(outcomes={0: "diverged"}), "b": Variant()}, seeds=2)
    (row, *_) = verdict_table(judge(study)[1]).rows
    assert row["95% interval"] == "\N{MINUS SIGN}1.000 to +1.000"
    assert (row["Verdict"], row["Detectable"]) == ("inconclusive", "nothing")
    assert "many more seeds" in row["Note"]


def test_an_unfinished_sweep_lists_what_is_absent(study):
    never = Variant(outcomes=dict.fromkeys(range(3), "missing"))
    study.sweep({"a": Variant(), "b": Variant(-0.1, outcomes={2: "crashed"}), "c": never})
    study.run("a", Variant(-0.5), seed=0, key="bbbb")
    study.run("a", Variant(-0.5), seed=7)
    scores, verdicts = judge(study)
    assert [(run.variant, run.state) for run in scores.study.absent] == [
        ("b", "crashed or running"),
        *[("c", "missing")] * 3,
        ("a", "superseded"),
        ("a", "not in the sweep"),
    ]
    assert list(verdicts.all_runs["verdict"]) == ["worse", "no verdict"]
    assert "1 run crashed or running, 3 runs missing" in " ".join(caveats(scores, verdicts))


def test_without_a_plan_the_newest_folder_counts_and_the_first_variant_is_the_baseline(study):
    study.sweep({"z/old": Variant(), "b": Variant(-0.1)}, planned=False)
    for seed in range(3):
        study.run("b", Variant(0.05), seed, key="0000")
    study.run("z/old", Variant(outcomes={5: "crashed"}), 5)
    scores, verdicts = judge(study)
    assert (verdicts.baseline, verdicts.all_runs["verdict"].item()) == ("z/old", "better")
    absent = [(run.variant, run.state) for run in scores.study.absent]
    assert absent == [("z/old", "crashed or running"), *[("b", "superseded")] * 3]


def test_test_scores_are_used_only_when_asked_for(study):
    study.sweep({"a": Variant(), "b": Variant(0.05)}, folds=2, planned=False)
    with pytest.raises(UserError, match="test=true"):
        judge(study, split="test")
    study.splits = ("val", "test")
    for name in "ab":
        study.run(name, Variant(), seed=8)
        study.run(name, Variant(), seed=9)
    assert judge(study)[1].all_runs["patients"].item() == 20
    scores, verdicts = judge(study, split="test")
    assert (verdicts.all_runs["patients"].item(), verdicts.all_runs["seeds"].item()) == (10, 2)
    assert "12 runs not scored on this split" in " ".join(caveats(scores, verdicts))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"truth_digests": {"val": "other"}}}, "different patients or labels"),
        ({"data": {"classes": ["lv"]}}, "different classes"),
        ({"data": {"split": "overfit"}}, "overfit"),
        ({"protocol": "Per slice."}, "different protocols"),
        ({"fold": 1}, "no fold in common"),
        ({"format_version": 2}, "format version 2"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(study, changes, message):
    study.run("a", Variant(), 0)
    study.run("b", Variant(), 0, **changes)
    with pytest.raises(UserError, match=message):
        judge(study)


def test_a_folder_without_runs_is_refused(study):
    with pytest.raises(UserError, match="not a folder"):
        judge(study)
    study.run("a", Variant(outcomes={0: "crashed"}), 0)
    with pytest.raises(UserError, match="no finished run"):
        judge(study)


def test_unknown_spacing_is_explained(study):
    study.spacing_known = False
    study.sweep({"a": Variant(), "b": Variant()})
    assert "voxel spacing" in " ".join(caveats(*judge(study)))
    with pytest.raises(UserError, match="needs millimetres"):
        judge(study, metric="hd95_mm")


def test_a_patient_with_nothing_to_segment_is_left_out_of_every_run(study):
    study.sweep({"a": Variant(), "b": Variant()})
    path = run_folders(study.path)[0].cases
    cases = read_table(path)
    cases.loc[cases["patient"] == "patient003", "dice"] = None
    write_table(path, cases.to_dict("records"))
    scores, verdicts = judge(study)
    assert verdicts.all_runs["patients"].item() == 9
    assert "leave out 1 patient" in " ".join(caveats(scores, verdicts))


def test_unequal_costs_and_mixed_repeats_are_flagged(study):
    study.sweep({"a": Variant(), "b": Variant(parameters=850_000)}, planned=False)
    assert caveats(*judge(study))[1:] == []
    study.run("c", Variant(parameters=3_200_000), 0)
    study.run("b", Variant(parameters=850_000), 3, steps=50)
    mixed, cost = caveats(*judge(study))[1:]
    assert mixed.startswith("Runs of b differ in steps")
    assert "c has 4 times the baseline's parameters" in cost


def test_means_over_different_folds_are_flagged(study):
    study.sweep({"a": Variant(), "b": Variant()}, planned=False)
    study.run("a", Variant(-0.4), seed=0, fold=1)
    assert verdicts_of(study) == {"b": "equivalent"}
    assert "over different patients" in caveats(*judge(study))[1]


def test_the_spread_over_seeds_leaves_out_differences_between_folds(study):
    for fold, seed, effect in [(0, 0, 0), (0, 1, 0), (0, 2, 0), (1, 0, -0.4), (1, 1, -0.4)]:
        study.run("a", Variant(effect), seed, fold)
    mean, sd = judge(study)[0].over_seeds("dice").loc["a"]
    assert mean == pytest.approx(0.67, abs=0.01)
    assert sd < 0.005
