import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from segexp.data.readers.acdc import NAMED_SPLITS
from segexp.data.readers.base import Case, Reader
from segexp.data.splits import make_split
from segexp.errors import UserError
from segexp.specs.data import DataSpec


def names(*numbers):
    return [f"patient{number:03d}" for number in numbers]


def split_of(numbers=range(1, 151), copies=None, classes=None, **options):
    """ACDC's patients, without their files. `copies` maps a patient to the one it duplicates,
    and `classes` to the label ids that it has."""
    reader = Reader(DataSpec(**options))
    reader.named_splits = NAMED_SPLITS
    scans, labels = {}, {}
    for number, patient in zip(numbers, names(*numbers), strict=True):
        for frame in ("frame01", "frame12"):
            path, group = Path(f"{patient}_{frame}"), str((number - 1) // 20)
            case = Case(path.name, patient, (path,), path, number > 100, group)
            scans[case] = f"{(copies or {}).get(number, number)}-{frame}"
            labels[case] = (classes or {}).get(number, ())
    return make_split(reader.spec, reader.describe({}), scans, labels).patients


def from_file(name, text, **options):
    Path(name).write_text(text)
    return split_of(split=name, **options)


@pytest.mark.parametrize(
    ("split", "val", "test"),
    [
        (
            "ssl4mis",
            "2 19 28 30 39 45 78 82 85 87",
            "1 7 8 11 13 22 24 33 52 59 64 65 66 68 75 80 81 83 84 93",
        ),
        (
            "nnformer",
            "89 90 91 93 94 96 97 98 99 100",
            "2 3 8 9 12 14 17 24 42 48 49 53 55 64 67 79 81 88 92 95",
        ),
    ],
)
def test_published_fixed_splits(split, val, test):
    val, test = (names(*map(int, listed.split())) for listed in (val, test))
    train = sorted(set(names(*range(1, 101))) - {*val, *test})
    assert split_of(split=split) == {"train": train, "val": val, "test": test}
    assert split_of(split=split, fold="all")["train"] == sorted(train + val)
    with pytest.raises(UserError, match="has folds 0 to 0"):
        split_of(split=split, fold=1)
    with pytest.raises(UserError, match=f"lacks: {train[0]}"):
        split_of([n for n in range(1, 101) if names(n) != train[:1]], split=split)


def test_nnunet_folds():
    shuffled = np.array(names(*range(1, 101)))[np.random.RandomState(1234).permutation(100)]
    for fold in range(5):
        patients = split_of(split="nnunet", fold=fold)
        assert patients["val"] == sorted(shuffled[fold::5])
        assert (len(patients["train"]), patients["test"]) == (80, names(*range(101, 151)))


def test_a_published_split_that_parts_two_copies_is_kept_with_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr("segexp.data.splits.log.warning", lambda *parts: warnings.append(parts))
    assert split_of(copies={76: 74}, split="nnunet", fold=2) == split_of(split="nnunet", fold=2)
    assert len(warnings) == 1
    assert "patient074" in warnings[0][1]


@pytest.mark.parametrize("folds", [2, 5, 7])
def test_kfold_partitions_the_patients_evenly_by_diagnosis(folds):
    splits = [split_of(folds=folds, fold=fold) for fold in range(folds)]
    assert sorted(p for split in splits for p in split["val"]) == names(*range(1, 101))
    for split in splits:
        assert sorted(split["train"] + split["val"]) == names(*range(1, 101))
        groups = Counter((int(patient[-3:]) - 1) // 20 for patient in split["val"])
        assert set(groups.values()) <= {20 // folds, -(-20 // folds)}


def test_kfold_keeps_copies_of_a_scan_together():
    vals = [set(split_of(copies={9: 3, 50: 3, 76: 74}, fold=fold)["val"]) for fold in range(5)]
    assert sum(map(len, vals)) == 100
    for same in (set(names(3, 9, 50)), set(names(74, 76))):
        assert any(same <= val for val in vals)
    with pytest.raises(UserError, match=r"patient120_frame01 \(test\) are the same scan"):
        split_of(copies={120: 3})


@pytest.mark.parametrize("seed", range(10))
def test_rare_classes_reach_every_fold_that_they_can(seed):
    rng = np.random.default_rng(seed)
    numbers = range(1, rng.integers(15, 40))
    holders = {label: rng.choice(numbers, rng.integers(2, 8), replace=False) for label in (1, 2)}
    classes = {n: [label for label in holders if n in holders[label]] for n in numbers}
    vals = [split_of(numbers, classes=classes, fold=fold)["val"] for fold in range(5)]
    assert sorted(p for val in vals for p in val) == names(*numbers)
    assert np.ptp([len(val) for val in vals]) <= 1
    for patients in holders.values():
        reached = sum(bool(set(names(*patients)) & set(val)) for val in vals)
        assert reached == min(len(patients), 5)


def test_folds_that_every_class_reaches_stay_as_they_are():
    """Like Synapse, where two patients have no gallbladder."""
    classes = {n: [6] if n in (23, 35) else [4, 6] for n in range(1, 101)}
    for fold in range(5):
        assert split_of(classes=classes, fold=fold) == split_of(fold=fold)


def test_an_inner_split_leaves_the_folds_validation_patients_out():
    outer, inner = split_of(), split_of(inner_split=True)
    assert sorted(inner["train"] + inner["val"]) == outer["train"]
    assert len(inner["val"]) == 16
    assert len(split_of([1, 2, 3], folds=3, inner_split=True)["val"]) == 1


def test_fractions_nest_stay_stratified_and_leave_validation_alone():
    splits = [split_of(fraction=fraction) for fraction in (0.001, 0.125, 0.35, 1)]
    assert [len(split["train"]) for split in splits] == [1, 10, 28, 80]
    for smaller, larger in pairwise(splits):
        assert set(smaller["train"]) < set(larger["train"])
        assert smaller["val"] == larger["val"]
    assert set(Counter((int(p[-3:]) - 1) // 20 for p in splits[1]["train"]).values()) == {2}
    assert split_of(train_patients=10) == splits[1]


def test_overfit_validates_on_what_it_trains_on():
    patients = split_of(split="overfit", train_patients=2)
    assert patients["train"] == patients["val"]
    assert len(patients["train"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "ssl4miss"}, "Did you mean 'ssl4mis'"),
        ({"fold": 5}, "has folds 0 to 4"),
        ({"numbers": [1, 2]}, "too few for 5 folds"),
        ({"split": "absent.yaml"}, "Cannot read absent.yaml"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(UserError, match=message):
        split_of(**options)


def test_a_yaml_file_names_patients_cases_or_files():
    text = "Train: [patient001, PATIENT002_frame01]\nvalidation: [patient003_frame12.nii.gz]\n"
    expected = {"train": names(1, 2), "val": names(3), "test": names(4)}
    assert from_file("a.yaml", f"{text}test: [patient004]") == expected
    assert from_file("a.yaml", f"{text}test: null")["test"] == names(*range(101, 151))
    assert from_file("a.yaml", text, fold="all")["train"] == names(1, 2, 3)


def test_a_file_without_validation_is_cut_into_folds():
    text = json.dumps({"train": names(*range(1, 6))})
    assert sorted(from_file("a.json", text, fold=k)["val"][0] for k in range(5)) == names(
        *range(1, 6)
    )


def test_nnunets_splits_final_gives_a_fold_for_each_entry():
    frames = [[f"{patient}_frame01", f"{patient}_frame12"] for patient in names(1, 2, 3)]
    folds = [{"train": frames[k - 1] + frames[k - 2], "val": frames[k]} for k in range(3)]
    for fold in range(3):
        patients = from_file("splits_final.json", json.dumps(folds), fold=fold)
        assert (patients["val"], len(patients["train"])) == (names(fold + 1), 2)
    with pytest.raises(UserError, match="has folds 0 to 2"):
        split_of(split="splits_final.json", fold=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "{train: [patient001_frame01], val: [patient001_frame12]}",
            "patient001 in both train and val",
        ),
        (
            "{train: [patient001], val: [patient002], test: [patient002]}",
            "patient002 in both val and test",
        ),
        ("{train: [patient003], val: [patient009]}", "are the same scan"),
        ("{train: [patient001, 2], val: [patient003]}", "lacks: 2. Its names look like"),
        ("{train: [patient001], valid: [patient002]}", "'valid' is not a list named"),
        ("{train: patient001}", "'train' is not a list"),
        ("{train: [], val: [patient001]}", "no patient to train on"),
        ("[{train: [patient001], val: [patient002]}, {train: [patient002]}]", "each needs a `val`"),
        ("{val: [patient001]}", "needs `train`"),
        ("", "needs `train`"),
        ("{train: [", "not valid YAML"),
    ],
)
def test_wrong_files_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        from_file("a.yaml", text, copies={9: 3})
