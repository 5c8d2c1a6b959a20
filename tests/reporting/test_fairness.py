"""What a verdict depends on: the budget, the rate, the recipe, other axes, classes and datasets."""

from dataclasses import replace

import pytest
from reporting.generated_study import GeneratedStudy, Variant, crossed, examined, verdicts_of
from scipy import stats

from segexp import UserError
from segexp.records.formats import TunedRate
from segexp.reporting.paper.methods import methods
from segexp.reporting.paper.results import main_caption
from segexp.reporting.report import write_report
from segexp.reporting.sections.answer import finding, joint_finding, scope
from segexp.reporting.sections.caveats import caveats
from segexp.reporting.study import load_study
from segexp.reporting.verdicts.datasets import across_datasets, overall
from segexp.reporting.verdicts.rates import tuning_command
from segexp.reporting.verdicts.recipe import _AUGMENTATIONS
from segexp.reporting.verdicts.seeds import seeds_wanted
from segexp.specs.augment import AugmentSpec
from segexp.specs.report import ReportSpec


@pytest.fixture
def study(tmp_path):
    return GeneratedStudy(tmp_path / "study")


def test_a_closing_gap_reads_learns_more_slowly(study):
    variants = {
        "base": Variant(),
        "slow": Variant(-0.04, early_effect=-0.1),
        "bad": Variant(-0.03),
        "caught_up": Variant(0, early_effect=-0.05),
        "quick": Variant(0.02, early_effect=0.06),
        "sinking": Variant(-0.03, early_effect=-0.01),
    }
    study.sweep(variants, budgets=(0.25, 1))
    found = examined(study)
    assert found.budgets.trends == {
        "slow": "learns more slowly",
        "caught_up": "learns more slowly",
        "quick": "learns faster",
        "sinking": "the gap widens",
    }
    assert found.verdicts["difference"][0] == pytest.approx(-0.04, abs=0.003)
    assert found.budgets.early_difference("slow") == pytest.approx(-0.1, abs=0.003)
    assert "slow learns more slowly: it is worse by 0.0" in finding(found)
    assert "caught_up learns more slowly (further behind at 25% of the budget)" in finding(found)
    assert "3 seeds a variant and 1,000 steps" in scope(found)
    assert "The gap of slow closes as the budget grows." in main_caption([found])


@pytest.mark.parametrize(("rise_steps", "is_said"), [(150, False), (600, True)])
def test_the_answer_says_when_curves_are_still_rising(study, rise_steps, is_said):
    replace(study, extras=True, rise_steps=rise_steps).sweep({"a": Variant(), "b": Variant()}, 2)
    assert ("the curves are still rising steeply" in scope(examined(study))) == is_said


def test_without_tuning_the_answer_says_so_and_gives_the_command(study):
    command = "segexp train -m sweeps=skip tune=none 'data.root=/my scans'"
    study.sweep({"a": Variant(), "b": Variant()}, commands=[command])
    found = examined(study)
    assert "at one shared rate" in scope(found)
    assert (
        tuning_command(found.scores) == "segexp train -m sweeps=skip 'data.root=/my scans' tune=lr"
    )
    assert "my scans" not in scope(found)
    assert "learning rate was 0.008, and was not tuned" in methods([found])


def test_tuned_rates_are_stated(study):
    tuning = {
        "a": TunedRate(shared_lr=0.008, lr=0.008, dice={0.008: 0.8}),
        "b": TunedRate(shared_lr=0.008, lr=0.000125, dice={0.008: 0}, at_limit=True),
    }
    study.sweep({"a": Variant(), "b": Variant(lr=0.000125)}, tuning=tuning)
    found = examined(study)
    assert "each at its own tuned rate" in scope(found)
    assert tuning_command(found.scores) == ""
    assert found.recipe.stated("Learning rate") == "0.008 for a; 0.000125 for b"
    assert "The best rate of b is the highest or lowest" in " ".join(caveats(found))


@pytest.mark.parametrize(
    ("winners_rate", "losers_dice_there", "verdict", "words"),
    [
        (0.032, 0.82, "inconclusive", "as the different learning rates could explain the gap"),
        (0.032, 0.70, "worse", ""),
        (0.008, 0.82, "worse", "tuning cannot rule out that another learning rate would close"),
    ],
)
def test_a_gap_that_the_rates_could_explain(study, winners_rate, losers_dice_there, verdict, words):
    def tuned(lr, high):
        runs = {0.002: [0.7, 0.7], 0.008: [0.8, 0.8], 0.032: [high - 0.001, high + 0.001]}
        return TunedRate(shared_lr=0.008, lr=lr, dice={}, runs=runs)

    tuning = {"a": tuned(winners_rate, 0.82), "b": tuned(0.008, losers_dice_there)}
    study.sweep({"a": Variant(), "b": Variant(-0.02)}, tuning=tuning)
    found = examined(study)
    assert set(found.verdicts["verdict"]) == set(found.by_class["verdict"]) == {verdict}
    assert found.verdicts["rate_may_explain"].item() == bool(words)
    assert words in finding(found)


def test_an_effect_that_the_rates_could_explain_is_withheld(study):
    variants = crossed(lambda a, b: -0.02 * a - 0.05 * b, a=[0, 1], b=[0, 1])
    runs = {0.002: [0.7, 0.7], 0.008: [0.8, 0.8], 0.032: [0.82, 0.82]}
    tuning = {
        name: TunedRate(shared_lr=0.008, lr=0.008 if one.axes["a"] else 0.032, dice={}, runs=runs)
        for name, one in variants.items()
    }
    study.sweep(variants, tuning=tuning)
    assert list(examined(study).effects["verdict"][:2]) == ["inconclusive", "worse"]


def test_crossed_with_rates_best_meets_best(study):
    def effect(skip, factor):  # at the shared rate, projection loses
        return 0.03 * (skip == "projection") - 0.1 * (factor != {"none": 1, "projection": 4}[skip])

    variants = crossed(effect, skip=["none", "projection"], **{"optim.lr_factor": [0.25, 1, 4]})
    study.sweep(variants)
    found = examined(study)
    [row] = found.verdicts.itertuples()
    assert (found.question.baseline, row.variant) == ("skip=none", "skip=projection")
    assert (row.verdict, row.difference) == ("better", pytest.approx(0.03, abs=0.003))
    assert "each at the best of 3 learning rates" in scope(found)
    assert "The best rate of skip=projection is the highest" in " ".join(caveats(found))
    assert len(found.all_rates.present) == 6

    plain = replace(found, question=replace(found.question, tries=1))
    assert row.p == pytest.approx(3 * plain.verdicts["p"].item())


def test_a_best_rate_lost_to_one_collapse_makes_no_loser(study):
    variants = crossed(lambda _, rate: -0.05 * (rate == 1), skip=["a", "b"], **{"optim.lr": [1, 2]})
    variants["skip=b,optim.lr=2"].outcomes = {0: "collapsed"}
    study.sweep(variants)
    [row] = examined(study).verdicts.itertuples()
    assert (row.verdict, row.difference) == ("inconclusive", pytest.approx(-0.05, abs=0.003))
    assert "some runs failed" in row.note


def test_the_page_of_a_study_over_rates_budgets_and_post_processing(study):
    variants = crossed(lambda skip, rate: -0.02 * rate, skip=["a", "b"], **{"optim.lr": [1, 2]})
    study.sweep(
        {n: replace(v, unfiltered_effect=0) for n, v in variants.items()}, 2, budgets=(0.5, 1)
    )
    options = {"names": ("skip=a:Plain",), "baseline": "skip=b,optim.lr=2"}
    folder = write_report(ReportSpec(study=str(study.path), **options)).page.parent
    assert "| Plain | 1 | 0.85" in (folder / "tables/rates.md").read_text()
    assert "| At 50% | At 100% |" in (folder / "tables/budgets.md").read_text()
    assert "| Plain |" in (folder / "tables/without_postprocessing.md").read_text()
    assert (folder / "figures/budgets.pdf").exists()


def test_a_sweep_of_rates_alone_compares_the_rates(study):
    study.sweep(crossed(lambda factor: -0.05 * (factor != 1), **{"optim.lr_factor": [1, 4]}))
    assert verdicts_of(study) == {"optim.lr_factor=4": "worse"}
    assert "rate" not in scope(examined(study))


def test_crossed_axes_get_main_effects_and_interactions(study):
    def effect(skip, norm, loss):
        return 0.02 * (skip == "add") - 0.06 * (skip == "add" and norm == "none")

    study.sweep(crossed(effect, skip=["none", "add"], norm=["batch", "none"], loss=["ce", "dice"]))
    effects = examined(study).effects.set_index("effect")
    times = " \N{MULTIPLICATION SIGN} "
    expected = {"skip=add": -0.01, "norm=none": -0.03, "loss=dice": 0}
    expected |= {f"skip=add{times}norm=none": -0.06}
    expected |= {f"skip=add{times}loss=dice": 0, f"norm=none{times}loss=dice": 0}
    assert effects["difference"].to_dict() == pytest.approx(expected, abs=0.003)
    assert list(effects["verdict"][1:]) == [
        "worse",
        "equivalent",
        "interacts",
        "additive",
        "additive",
    ]


def test_axes_that_are_not_fully_crossed_get_no_effects(study):
    variants = crossed(lambda *_: 0, skip=["none", "add"], norm=["batch", "none"])
    variants.popitem()
    study.sweep(variants, seeds=2)
    assert examined(study).effects.empty


def test_each_class_gets_a_verdict_corrected_for_their_number(study):
    study.sweep({"a": Variant(), "b": Variant(class_effects={"rv": 0.03, "myo": -0.03})}, seeds=4)
    found = examined(study)
    assert found.verdicts["verdict"].item() == "equivalent"
    assert list(found.by_class["verdict"]) == ["better", "worse", "equivalent"]
    smallest = found.by_class.loc[found.by_class["p"].idxmin()]
    t = abs(smallest["difference"]) / smallest["standard_error"]
    assert smallest["p"] == pytest.approx(3 * 2 * stats.t.sf(t, smallest["df"]))


def test_a_verdict_that_post_processing_decides_is_named(study):
    variants = {"a": Variant(unfiltered_effect=0), "b": Variant(unfiltered_effect=-0.05)}
    study.sweep(variants | {"c": Variant(unfiltered_effect=0)}, seeds=4)
    found = examined(study)
    assert "Without post-processing, b is worse instead of equivalent." in caveats(found)
    assert "to keep the largest component; without it, b is worse" in methods([found])


def test_a_rule_that_the_folds_chose_differently_is_said_to_be_one_folds(study):
    study.sweep({"a": Variant(unfiltered_effect=0), "b": Variant(unfiltered_effect=0)}, seeds=2)
    assert "first fold" not in methods([examined(study)])
    last = examined(study).scores.scored("b")[-1].folder.summary
    last.write_text(last.read_text().replace("Keep the largest component.", ""))
    assert "(in the first fold; each chooses its own) for" in methods([examined(study)])


def test_every_augmentation_has_words_for_the_methods():
    assert set(_AUGMENTATIONS) == set(AugmentSpec.model_fields) - {"name", "options"}


def test_a_3d_run_is_not_said_to_train_on_slices(study):
    study.sweep({"a": Variant(), "b": Variant()}, seeds=2)
    config = examined(study).recipe.runs["b"].folder.config
    config.write_text(config.read_text().replace('"spatial_dims": 2', '"spatial_dims": 3'))
    recipe = examined(study).recipe
    assert "a 3D U-Net" in recipe.stated("Network") and recipe.budget.endswith("samples")


def test_the_recipe_comes_from_the_runs(study):
    foreign = Variant(summary={"unused_options": ["model.deep_supervision", "stem"]})
    study.sweep({"unet": Variant(), "mine": foreign}, seeds=2)
    found = examined(study)
    assert found.recipe.stated("Optimiser") == "Muon with linear decay after 5% warm-up"
    assert found.recipe.stated("Augmentation") == "rotation (up to 25 degrees) and gamma (1.6)"
    assert "options model.deep_supervision and stem do not apply to mine" in caveats(found)[-1]


def test_seeds_are_added_only_where_they_help(study):
    variants = {
        "base": Variant(),
        "noisy": Variant(run_noise=0.02),
        "far": Variant(-0.3, run_noise=0.005),
        "uneven": Variant(patient_noise=0.06),
    }
    study.sweep(variants, max_seeds=10)
    assert seeds_wanted(load_study(study.path)) == {"base": 5, "noisy": 5, "far": 3, "uneven": 3}
    assert seeds_wanted(load_study(study.path), max_seeds=4)["noisy"] == 4
    assert "Needs more patients" in examined(study).verdicts["note"][2]


def test_the_answer_says_when_only_more_patients_would_help(study):
    study.sweep({"a": Variant(), "b": Variant(patient_noise=0.06)})
    assert finding(examined(study)).endswith("and only more patients would help.")


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["better", "better"], "better"),
        (["better", "inconclusive"], "inconclusive"),
        (["better", "equivalent"], "mixed"),
        (["better", "worse", "inconclusive"], "mixed"),
        (["equivalent", "no verdict"], "inconclusive"),
    ],
)
def test_the_rule_for_several_datasets(verdicts, expected):
    assert overall(verdicts) == expected


def test_several_datasets_get_a_verdict_each_and_one_for_the_whole(tmp_path):
    studies = []
    for name, effect in {"hearts": 0.04, "livers": -0.04}.items():
        study = GeneratedStudy(tmp_path / name, dataset=name)
        study.sweep({"base": Variant(), "good": Variant(0.03), "fickle": Variant(effect)})
        studies.append(examined(study))
    assert joint_finding(studies, across_datasets(studies)) == (
        "Against base, good is better on both datasets; the verdict on fickle depends on the "
        "dataset (better on hearts, worse on livers)."
    )
    with pytest.raises(UserError, match="different baselines"):
        across_datasets([studies[0], examined(study, baseline="good")])
    with pytest.raises(UserError, match="Two studies are of hearts"):
        across_datasets([studies[0], studies[0]])
