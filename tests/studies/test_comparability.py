"""Whatever differs between two compared runs is an axis, or in their names."""

import json
import shutil
from pathlib import Path

import pytest

import segexp
from segexp.errors import UserError
from segexp.inference.ensemble import find_runs
from segexp.records.tables import read_table
from segexp.reporting.study import DUPLICATE, SUPERSEDED, load_study
from segexp.runs import fingerprint

STUDY = Path("outputs/study")
OWN_POOL = "downsampling=own_pool:Pool"


@pytest.fixture
def single(blobs):
    return lambda *overrides: segexp.fit(*blobs, "study=study", *overrides)


def counted(path=STUDY):
    return sorted((run.summary.variant, run.summary.seed) for run in load_study(path).runs)


def test_a_rate_edited_between_two_commands_is_not_blamed_on_a_variant(run_study, caplog):
    def command(rate, pool):
        Path("mine.yaml").write_text(
            f"axes: {{downsampling: [maxpool, avgpool]}}\nfixed: {{optim.lr: {rate}}}"
        )
        return run_study("sweeps=mine", f"downsampling={pool}", "study=study")

    command(0.02, "maxpool")
    command(1e-5, "avgpool")
    assert counted() == [("downsampling=avgpool", 0)]
    assert "optim.lr (0.02 against 1e-05)" in caplog.text
    command(0.02, "avgpool")
    assert counted() == [("downsampling=avgpool", 0), ("downsampling=maxpool", 0)]


def test_a_named_set_counts_as_the_file_defines_it_today(run_study):
    def command(channels, *arguments):
        sets = f"{{small: {{model.width: 1}}, large: {{model.width: {channels}}}}}"
        Path("mine.yaml").write_text(f"axes: {{size: {sets}}}\ntune: none")
        return run_study("sweeps=mine", "study=study", *arguments)

    command(2)
    assert command(2, "size=small") == []
    assert counted() == [("size=large", 0), ("size=small", 0)]
    command(3, "size=small")
    assert counted() == [("size=small", 0)]


def test_single_runs_on_edited_training_labels_are_not_compared(single, edit_labels):
    patient = single("skip=none").read_summary().data.patients["train"][0]
    edit_labels("blobs", patient)
    single("skip=repeat")
    with pytest.raises(UserError, match=f"scans or labels of {patient}"):
        load_study(STUDY)
    single("skip=none")
    single("skip=none", "data.fraction=0.5")
    assert len(counted()) == 3


def test_single_runs_of_other_code_are_not_compared_unless_asked(single, gain, monkeypatch):
    single(OWN_POOL)
    gain(2)
    single(OWN_POOL, "skip=repeat")
    with pytest.raises(UserError, match="the code of own_helper"):
        load_study(STUDY)
    gain(1)
    single(OWN_POOL, "skip=repeat")
    monkeypatch.setattr(fingerprint, "WEIGHTS_CODE", "edited")
    single("skip=repeat", "reuse_across_code=true")
    assert len(counted()) == 3
    single("skip=none")
    with pytest.raises(UserError, match="segexp's code"):
        load_study(STUDY)


def test_a_setting_that_no_name_shows_is_put_into_the_name(blobs):
    def single(rate, *overrides):
        Path("conf/optim").mkdir(parents=True, exist_ok=True)
        Path("conf/optim/mine.yaml").write_text(f"name: adam\nlr: {rate}")
        segexp.fit(*blobs, "optim=mine", "study=study", *overrides, config_dir="conf")

    single(0.02, "variant=first")
    single(0.02, "variant=typed", "skip=repeat")
    single(0.001, "variant=edited", "downsampling=avgpool")
    assert list(load_study(STUDY).variants) == ["first", "typed", "edited,optim.lr=0.001"]
    single(0.001, "variant=first", "seed=1")
    with pytest.raises(UserError, match=r"differ in optim\.lr"):
        load_study(STUDY)


def test_all_runs_are_scored_alike_or_refused(run_study, single):
    study = ("skip=none,repeat", "study=study")
    run_study(*study, "seed=0,1")
    single("skip=repeat", "variant=skip=repeat", "scoring.largest_component=true")
    with pytest.raises(UserError, match=r"different scoring\.largest_component"):
        load_study(STUDY)

    before = [run.read_bytes() for run in sorted(STUDY.rglob("last.ckpt"))]
    assert len(run_study(*study, "seed=1", "scoring.largest_component=true")) == 3
    assert [bool(run.summary.postprocessing) for run in load_study(STUDY).runs] == [True] * 4
    assert before == [run.read_bytes() for run in sorted(STUDY.rglob("last.ckpt"))]


def test_a_moved_dataset_keeps_its_runs_and_another_has_its_own_study(run_study, write_blobs):
    (first, _) = run_study("skip=none,repeat")
    shutil.move("blobs", Path("elsewhere/blobs"))
    added = run_study("skip=repeat,projection", "data.root=elsewhere/blobs")
    study = load_study(first.folder.study)
    assert (len(added), len(study.runs), study.record.baseline) == (1, 3, "skip=none")

    (other, _) = run_study("skip=none,repeat", f"data.root={write_blobs('others', seed=1)}")
    assert other.folder.study != first.folder.study


def test_copied_runs_count_once(run_study, single):
    alone = single("variant=alone", "study=elsewhere")
    shutil.copytree(alone.path.parent, STUDY / "skip=none")
    assert len(run_study("skip=none,repeat", "study=study")) == 1
    assert counted() == [("skip=none", 0), ("skip=repeat", 0)]
    assert load_study(STUDY).name == "study"

    shutil.copytree(alone.path.parent, alone.study / "a copy")
    single("variant=twin", "study=elsewhere")
    study = load_study(alone.study)
    assert [run.folder for run in study.runs] == [alone]
    assert [run.state for run in study.absent] == [DUPLICATE] * 2


def test_after_an_edit_is_undone_reports_and_ensembles_take_the_same_run(single, gain):
    first = single(OWN_POOL)
    gain(2)
    second = single(OWN_POOL)
    assert (
        find_runs([first.path.parent]) == [second.path] == [load_study(STUDY).runs[0].folder.path]
    )
    gain(1)
    single(OWN_POOL)
    assert find_runs([first.path.parent]) == [first.path] == [load_study(STUDY).runs[0].folder.path]
    assert [run.state for run in load_study(STUDY).absent] == [SUPERSEDED]


def test_no_score_is_kept_of_labels_that_changed_while_the_study_ran(
    run_study, edit_labels, monkeypatch, capsys
):
    from segexp.runs import results

    (clean,) = run_study("seed=0", "study=clean")
    patient, score = clean.dataset.split.patients["val"][0], results._score
    kept = (file := Path(f"blobs/labels/{patient}.nii.gz")).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(results, "_score", lambda *a: edit_labels("blobs", patient) or score(*a))
        run_study("seed=0", "study=study")
    assert "changed" in capsys.readouterr().out
    file.write_bytes(kept)
    (again,) = run_study("seed=0", "study=study")
    assert again.folder.cases.read_text() == clean.folder.cases.read_text()


def test_test_rows_stay_when_the_run_is_scored_again(single):
    split = {"train": [f"case{n}" for n in range(6)], "val": ["case6"], "test": ["case8", "case9"]}
    Path("split.json").write_text(json.dumps(split))
    folder = single("data.split=split.json", "test=true")
    for _ in range(2):
        single("data.split=split.json", "scoring.protocols=[slicewise]")
        assert list(read_table(folder.cases)["split"]) == ["val", "test", "test"]
        assert "slicewise" in folder.read_summary().scores["test"].protocols
        folder.summary.write_text("{")


def test_a_fold_without_a_lesion_has_not_collapsed(single, write_blobs):
    write_blobs("blobs", empty=(8, 9))
    split = {"train": [f"case{n}" for n in range(8)], "val": ["case8", "case9"]}
    Path("split.json").write_text(json.dumps(split))
    options = ("data.split=split.json", "trainer.max_steps=200", "data.normalization=window")
    options += ("data.window_hu=[0,250]", "data.context=1")
    folder = single(*options, "optim.lr=0.02")
    assert set(read_table(folder.cases)["empty"]) == {"both"}
    assert folder.read_summary().status == "finished"


def test_a_file_that_a_users_class_is_given_counts_by_its_content(single, write_module):
    write_module(
        "own_loss.py",
        "import torch\nclass Loss(torch.nn.CrossEntropyLoss):\n"
        "    def __init__(self, file): super().__init__(label_smoothing=float(open(file).read()))",
    )
    loss = ("loss=own_loss:Loss", "loss.options.file=smoothing.txt")
    Path("smoothing.txt").write_text("0.1")
    first = single(*loss)
    Path("smoothing.txt").write_text("0.2")
    single(*loss, "skip=repeat")
    with pytest.raises(UserError, match=r"the content of smoothing\.txt"):
        load_study(STUDY)
    assert single(*loss) != first
