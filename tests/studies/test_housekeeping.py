"""`status` and `clean` on folders as commands leave them, and beside a real study."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import segexp
from segexp import clean, status, train
from segexp.errors import UserError
from segexp.files import file_lock, write_text
from segexp.records.answer import Answer
from segexp.records.folders import RunFolder, run_folders
from segexp.records.formats import PlannedRun, StudyRecord, write_record
from segexp.records.heartbeat import PROGRESS_FILE, RunProgress, is_running, recording_progress
from segexp.records.leases import Lease, lease, leases_of
from segexp.studies.activity import announcing
from segexp.studies.launch.cluster import job_states
from segexp.studies.states import RunState

STUDY = Path("outputs/study")


@pytest.fixture(autouse=True)
def cache(trained_run, tmp_path, monkeypatch):
    """Its own, so that nothing is removed from under other tests."""
    monkeypatch.setenv("SEGEXP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shown(capsys):
    def run(verb, *arguments):
        capsys.readouterr()
        assert verb.main(list(arguments)) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def rows(shown):
    """Each run's line of `status`, with single spaces and without its name."""

    def read():
        lines = (line.split() for line in shown(status, "study=study").splitlines())
        return {w[0].partition("/")[0]: " ".join(w[1:]) for w in lines if w and "/fold" in w[0]}

    return read


@pytest.fixture
def finished(trained_run):
    def copy(variant, key="new", days_ago=0, study=STUDY):
        folder = RunFolder(study / variant / f"fold0-seed0-{key}")
        shutil.copytree(trained_run.path, folder.path)
        summary = trained_run.read_summary()
        changes = {"variant": variant, "finished_at": summary.finished_at - timedelta(days_ago)}
        write_record(folder.summary, summary.model_copy(update=changes | {"fingerprint": None}))
        return folder

    return copy


def plan(*variants):
    runs = [PlannedRun(variant=v, fold=0, seed=0, folder=f"{v}/fold0-seed0-new") for v in variants]
    axes = {variant: {} for variant in variants}
    record = StudyRecord(commands=[], baseline=variants[0], variants=axes, runs=runs)
    write_record(STUDY / "study.json", record)
    return [RunFolder(STUDY / run.folder) for run in runs]


def state_of(folder, state="queued", **more):
    return RunState(SimpleNamespace(folder=folder), state, **more)


def test_each_state_of_a_run_and_the_time_left(finished, trained_run, rows, shown, monkeypatch):
    _, running, queued, crashed, killed = plan("done", "running", "queued", "crashed", "killed")
    finished("done")
    with pytest.raises(MemoryError), recording_progress(crashed):
        raise MemoryError("no room\nat all")
    RunProgress(step=30, total_steps=100).write(killed.path / PROGRESS_FILE)
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    with announcing(STUDY) as announce, file_lock(running.lock):
        announce([state_of(running, "running", place="GPU 1"), state_of(queued)])
        with pytest.raises(KeyboardInterrupt), recording_progress(running) as advance:
            for step in (1, 21):
                now[0] += 40
                advance(step, 621)
            dice = trained_run.read_summary().scores["val"].mean_dice
            assert rows() == {
                "done": f"done 150 {dice:.3f}",
                "running": "running 21 of 621 20 min GPU 1",
                "queued": "queued",
                "crashed": "failed no room",
                "killed": "failed 30 of 100 its process is gone",
            }
            assert "1 running, 1 queued, 2 failed, 1 done" in shown(status)
            raise KeyboardInterrupt
    assert rows()["running"] == "stopped 21 of 621 interrupted"
    assert rows()["queued"] == "not started"
    assert "Nothing is running" in shown(status, f"study={STUDY}")


def test_a_run_on_a_node_whose_locks_are_out_of_sight():
    (folder,) = plan("far")
    RunProgress(machine="another").write(path := folder.path / PROGRESS_FILE)
    assert is_running(folder)
    os.utime(path, (0, time.time() - 600))
    assert not is_running(folder)


def test_slurm_is_asked_about_jobs_that_outlive_their_command(rows, monkeypatch):
    folders = plan("waits", "runs", "cancelled", "killed")
    with announcing(STUDY) as announce:
        announce([state_of(f, slurm_job=f"7_{number}") for number, f in enumerate(folders)])
    for number in (1, 3):
        progress = RunProgress(machine="node", slurm_job=f"7_{number}", step=5, total_steps=9)
        progress.write(folders[number].path / PROGRESS_FILE)
    jobs = {"7_0": ("PENDING", "Priority"), "7_1": ("RUNNING", "None")}
    monkeypatch.setattr("segexp.studies.housekeeping.status.job_states", lambda _: jobs)
    assert rows() == {
        "waits": "queued job 7_0: Priority",
        "runs": "running 5 of 9 job 7_1",
        "cancelled": "failed job 7_2 left the queue before the run began",
        "killed": "failed 5 of 9 its process is gone",
    }

    def silent(_):
        raise UserError("SLURM does not answer.")

    monkeypatch.setattr("segexp.studies.housekeeping.status.job_states", silent)
    assert "SLURM does not answer" in rows()["waits"]


def test_the_list_gives_each_studys_answer_age_and_size(finished, shown):
    assert "No studies in outputs" in shown(status)
    plan("a", "b")
    newest = finished("a"), finished("b")
    shutil.copytree(Path(__file__).parents[1] / "release/format1/study", "outputs/old")
    write_text(Path("outputs/broken/study.json"), "{")
    write_text(Path("outputs/check-acdc/scans.csv"), "")
    for path in Path("outputs/old").rglob("*"):
        os.utime(path, (0, time.time() - 7 * 86_400))
    assert "No answer yet" in shown(status)
    write_record(STUDY / "report/answer.json", Answer(answer="b is better."))
    _, study, old, broken = shown(status).strip().splitlines()
    assert re.fullmatch(r"study +2 done +\d+ \w+ ago +[\d.]+ .B +b is better\.", study)
    size = sum(path.stat().st_size for path in Path("outputs/old").rglob("*") if path.is_file())
    assert re.match(rf"old +1 done +7 days ago +{size / 1000:.3g} kB +Validation Dice 0\.", old)
    assert "damaged" in broken
    os.utime(newest[0].summary, (0, time.time() + 5))
    assert "Runs have changed" in shown(status)


def test_status_imports_nothing_heavy(finished):
    finished("a")
    script = """
import sys
from segexp import status
assert status.main([]) == status.main(["study=study"]) == 0
assert not {"torch", "numpy", "pandas", "hydra", "matplotlib"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("has_plan", [True, False])
def test_clean_removes_a_superseded_run_only_when_told_to(finished, shown, has_plan):
    old, new, other = finished("a", "old", days_ago=1), finished("a"), finished("b")
    if has_plan:
        plan("a")
    before = sorted(Path("outputs").rglob("*"))
    assert re.search(rf"superseded run +acdc +[\d.]+ .B .* can go +{old.path}", shown(clean))
    assert sorted(Path("outputs").rglob("*")) == before
    assert "Nothing to remove" in shown(clean, "remove=true", "unused_days=3")
    assert "Removed 1 of 1" in shown(clean, "study=study", "remove=true")
    assert run_folders(STUDY) == [new, other]
    assert len(list((STUDY / "a").iterdir())) == 1


def test_what_keeps_a_superseded_run(finished, shown):
    names = ("unreplaced", "noted", "corrected", "source", "linked", "busy")
    old = {name: finished(name, "old") for name in names}
    new = {name: finished(name) for name in names[1:]}
    plan(*names)
    write_text(old["noted"].figures / "for-the-paper.png", "mine")
    next(old["corrected"].path.glob("predictions/val/*.gz")).write_text("corrected")
    with new["source"].config.open("a") as config:
        config.write(f"weights: /moved/{old['source'].path}\n")
    Path("outputs/second/v").mkdir(parents=True)
    Path("outputs/second/v/fold0-seed0-old").symlink_to(old["linked"].path.absolute())
    with file_lock(old["busy"].lock):
        lines = shown(clean, "remove=true").splitlines()
    reasons = (
        "not finished",
        "for-the-paper",
        "predictions/val",
        "starts from",
        "linked",
        "in use",
    )
    for name, reason in zip(names, reasons, strict=True):
        assert reason in next(line for line in lines if line.endswith(f"/{name}/fold0-seed0-old"))
    with announcing(STUDY):
        assert "its study is running" in shown(clean, "remove=true")
    assert all(folder.checkpoint.exists() for folder in old.values())


def test_clean_leaves_cache_entries_in_use_and_what_is_not_segexps(cache, shown):
    class Holder:
        pass

    idle, here, far = (cache / "slices" / (digit * 32) for digit in "012")
    mine = [cache / "slices/mine/a", cache / "surveys/notes.json", cache / "scans-0123456789ab/a"]
    for path in (idle / "a", here / "a", far / "a", cache / f"surveys/{'a' * 32}.json", *mine):
        write_text(path, "x" * 2000)
    lease(idle, "hippocampus", Holder())
    lease(here, "acdc", holder := Holder())
    threads = threading.active_count()
    lease(here, "acdc", holder)
    assert threading.active_count() <= threads
    Lease(dataset="synapse", machine="another").write(leases_of(far) / "far.json")
    assert re.search(r"cached slices +hippocampus +2 kB .* can go", shown(clean))
    assert shown(clean, "remove=true").count("stays: in use") == 3
    assert (idle.exists(), here.exists(), far.exists()) == (False, True, True)

    del holder
    os.utime(leases_of(far) / "far.json", (0, 0))
    assert "Removed 3 of 3" in shown(clean, "only=cache", "remove=true")
    assert all(path.exists() for path in mine)


@pytest.mark.parametrize(
    ("verb", "option", "words"),
    [
        (status, "study=nowhere", "not a study's folder"),
        (status, "output_dir=nowhere", "Cannot read nowhere"),
        (clean, "output_dir=", "output_dir"),
        (clean, "remove=perhaps", "remove"),
    ],
)
def test_mistakes_get_one_line(verb, option, words, capsys):
    assert verb.main([option]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.fixture
def slow_study(quick, probe, monkeypatch, wait_until, rows):
    """Starts a study in which one variant dawdles, and returns once that is in mid-run."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    processes = []

    def start(*launcher):
        arguments = ["-m", *quick, *probe, "trainer.max_steps=60", "downsampling.options.gain=1,2"]
        arguments += ["downsampling.options.fates={g1:dawdle}", *launcher]
        command = [sys.executable, "-m", "segexp.train", *arguments]
        processes.append(study := subprocess.Popen(command, start_new_session=True))

        def is_in_mid_run():
            assert study.poll() is None
            time.sleep(0.1)
            lines = rows().values() if (STUDY / "study.json").exists() else []
            return any(re.match(r"running \d+ of 60 \d+ s", line) for line in lines)

        wait_until(is_in_mid_run)
        return study, arguments

    yield start
    for process in processes:
        process.terminate()
        process.wait()


def test_beside_a_real_study_and_after_it_is_killed(
    slow_study, quick, rows, shown, cache, diary, weights, wait_until
):
    study, arguments = slow_study("hydra.launcher.runs_per_device=1")
    assert list(rows().values())[1] == "queued"
    cached = sorted(cache.rglob("*"))
    assert "Nothing to remove" in shown(clean, "remove=true")
    assert sorted(cache.rglob("*")) == cached

    study.kill()
    os.kill(diary()[-1]["pid"], signal.SIGKILL)
    study.wait()
    wait_until(lambda: not any(map(is_running, run_folders(STUDY))), seconds=5)
    killed, waiting = rows().values()
    assert re.fullmatch(r"failed \d+ of 60 its process is gone", killed)
    assert waiting == "not started"

    assert "Removed" in shown(clean, "remove=true")
    assert not list(cache.glob("slices/*/*.npy"))
    assert train.main(arguments) == 0
    assert [line.split()[:2] for line in rows().values()] == [["done", "60"]] * 2
    alone = segexp.fit(*quick, "trainer.max_steps=60", "output_dir=alone")
    assert torch.equal(weights(run_folders(STUDY)[0]), weights(alone))


@pytest.mark.skipif(os.environ.get("SEGEXP_TEST_SLURM") != "1", reason="SEGEXP_TEST_SLURM is not 1")
def test_on_slurm_after_the_command_and_then_its_jobs_are_ended(
    slow_study, rows, shown, wait_until
):
    one_at_a_time = ("hydra.launcher.array_parallelism=1", "hydra.launcher.timeout_min=20")
    study, _ = slow_study("hydra/launcher=slurm", *one_at_a_time)
    study.kill()
    study.wait()
    running, queued = rows().values()
    jobs = [re.search(r"job (\d+_\d)", line)[1] for line in (running, queued)]
    try:
        assert running.startswith("running") and queued.startswith("queued")
        assert "Nothing to remove" in shown(clean, "remove=true")
    finally:
        subprocess.run(["scancel", *reversed(jobs)], check=True)
    wait_until(lambda: time.sleep(0.2) or not job_states().keys() & set(jobs))
    assert [line.split()[0] for line in rows().values()] == ["stopped", "failed"]
