"""These submit real jobs. Set SEGEXP_TEST_SLURM=1 where `sbatch` reaches a cluster for testing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import segexp
from segexp import train
from segexp.records.folders import run_folders

on_slurm = pytest.mark.skipif(
    os.environ.get("SEGEXP_TEST_SLURM") != "1", reason="SEGEXP_TEST_SLURM is not 1"
)
SLURM = ("-m", "hydra/launcher=slurm", "hydra.launcher.timeout_min=20")
STUDY = Path("outputs/study")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def exported(probe, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return probe


@on_slurm
def test_jobs_that_are_preempted_or_meet_the_time_limit_resume(
    quick, exported, diary, weights, wait_until
):
    steps = "trainer.max_steps=80"
    arguments = [*SLURM, *quick, *exported, steps, "hydra.launcher.name=requeued"]
    arguments += ["downsampling.options.gain=1", "+downsampling.options.fates={g1:dawdle}"]
    study = subprocess.Popen([sys.executable, "-m", "segexp.train", *arguments])
    try:
        for interruption in (("scontrol", "requeue"), ("scancel", "--signal=USR2")):
            goal = len(diary()) + 10
            wait_until(lambda goal=goal: len(diary()) >= goal or study.poll())
            job = slurm("squeue", "--me", "--noheader", "--name=requeued", "--format=%i").strip()
            slurm(*interruption, job)
            wait_until(lambda job=job: "PENDING" in slurm("squeue", "-j", job, "--format=%T"))
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert study.wait(300) in (0, 3)
    finally:
        study.terminate()
    # Three processes shared the steps, and none was taken twice.
    assert (len({entry["pid"] for entry in diary()}), len(diary())) == (3, 80)
    [folder] = run_folders(STUDY)
    alone = segexp.fit(*quick, steps, "downsampling=maxpool", "output_dir=alone")
    assert torch.equal(weights(folder), weights(alone))
    assert (STUDY / "report" / "report.html").exists()


@on_slurm
def test_each_rank_is_a_task_and_a_killed_job_costs_only_itself(
    quick, exported, diary, no_report, capsys
):
    if max(int(cpus.strip("+")) for cpus in slurm("sinfo", "-h", "--format=%c").split()) < 2:
        pytest.skip("no node has two CPUs")
    arguments = [*SLURM, *quick, *exported, "trainer.max_steps=2", "downsampling.options.gain=1,2"]
    arguments += ["+downsampling.options.fates={g1:kill}", "trainer=ddp", "trainer.devices=2"]
    assert train.main(arguments) == 1
    assert "gain=1 fold 0 seed 0: failed" in capsys.readouterr().out
    killed, spared = run_folders(STUDY)
    assert not killed.summary.exists()
    assert spared.read_summary().axes == {"downsampling.options.gain": 2}
    assert {entry["rank"] for entry in diary() if entry["gain"] == 2} == {0, 1}
    assert len([*STUDY.glob(".slurm/*/*_1_log.out")]) == 2


def test_without_slurm_the_message_says_so(quick, monkeypatch, capsys):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    assert train.main([*SLURM, *quick]) == 2
    assert "SLURM login node" in capsys.readouterr().err
