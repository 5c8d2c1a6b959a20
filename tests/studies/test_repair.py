"""Any damaged or absent record is named, and the same command makes it again."""

import json
import shutil
from pathlib import Path

import pytest

import segexp
from segexp.errors import UserError
from segexp.records.damage import damaged_records
from segexp.records.folders import run_folders
from segexp.reporting.study import DAMAGED, load_study

STUDY = Path("outputs/study")
COMMAND = ("skip=none,repeat", "study=study")
FORMAT_1 = Path(__file__).parents[1] / "release" / "format1" / "study"


def with_semicolons(file):
    file.write_text(file.read_text().replace(",", ";"))


def header_only(file):
    file.write_text(file.read_text().partition("\n")[0] + "\n")


def halved(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flipped_byte(file):
    content = bytearray(file.read_bytes())
    content[content.index(b"network.") + 1] ^= 1
    file.write_bytes(content)


def test_each_record_is_named_and_made_again(run_study, caplog, weights):
    _, job = run_study(*COMMAND)
    folder = job.folder
    scores, trained = folder.cases.read_text(), weights(folder)
    for file, damage in [
        *((folder.cases, damage) for damage in (with_semicolons, header_only, Path.unlink)),
        *((folder.summary, damage) for damage in (halved, Path.unlink)),
        *((file, Path.unlink) for file in (folder.history, folder.config)),
        *((folder.checkpoint, damage) for damage in (halved, flipped_byte, Path.unlink)),
    ]:
        caplog.clear()
        saved_at = folder.checkpoint.stat().st_mtime_ns
        damage(file)
        assert [one.folder for one in run_study(*COMMAND)] == [folder], file
        assert str(file) in caplog.text
        assert (damaged_records(folder), folder.cases.read_text()) == ([], scores)
        assert (folder.checkpoint.stat().st_mtime_ns != saved_at) == (file == folder.checkpoint)
        assert weights(folder).equal(trained)
    assert Path(f"{folder.checkpoint}.damaged").exists()


def test_a_report_names_a_damaged_run_and_goes_on_without_it(run_study):
    first, second = run_study(*COMMAND)
    first.folder.cases.write_bytes(first.folder.cases.read_bytes().replace(b"\n", b"\r\n"))
    with_semicolons(second.folder.cases)
    study = load_study(STUDY)
    assert [run.state for run in study.pending] == [DAMAGED]
    assert str(second.folder.cases) in study.notes[0]
    halved(first.folder.summary)
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        load_study(STUDY)


def test_study_json_is_made_again_with_the_runs_of_earlier_commands(run_study, caplog):
    run_study(*COMMAND, "seed=0,1")
    run_study("skip=repeat,projection", "study=study")
    before = {run.folder for run in load_study(STUDY).runs}
    halved(STUDY / "study.json")
    with pytest.raises(UserError, match=r"study\.json is damaged.*Repeat"):
        load_study(STUDY)
    assert run_study(*COMMAND) == []
    assert "study.json is damaged" in caplog.text
    assert {run.folder for run in load_study(STUDY).runs} == before


def test_a_single_run_repairs_itself(blobs, caplog):
    folder = segexp.fit(*blobs)
    folder.checkpoint.unlink()
    assert segexp.fit(*blobs) == folder
    assert f"{folder.checkpoint} is missing" in caplog.text
    assert segexp.load_run(folder.path).predict("blobs/images/case0.nii.gz").shape == (24, 24, 3)


def test_a_newer_format_is_not_taken_for_damage(blobs):
    folder = segexp.fit(*blobs)
    folder.summary.write_text(newer := json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade segexp"):
        segexp.fit(*blobs)
    assert folder.summary.read_text() == newer


@pytest.mark.parametrize("damage", [with_semicolons, header_only, Path.unlink])
def test_format_1_has_no_hashes_and_its_damage_shows_too(damage):
    (folder,) = run_folders(shutil.copytree(FORMAT_1, STUDY))
    assert damaged_records(folder) == []
    damage(folder.cases)
    with pytest.raises(UserError, match=r"cases\.csv"):
        load_study(STUDY)
