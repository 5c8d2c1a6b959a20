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
from segexp.specs.train import TrainerSpec
from segexp.studies.launch.cluster import job_states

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


@on_slurm
def test_a_job_in_a_hidden_partition_is_seen_whatever_the_users_defaults(monkeypatch):
    if os.geteuid():
        pytest.skip("making a partition needs root")
    slurm("scontrol", "create", "PartitionName=unseen", "Nodes=ALL", "Hidden=YES")
    job = slurm("sbatch", "--parsable", "--hold", "--partition=unseen", "--wrap=true").strip()
    try:
        monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
        assert job_states()[job][0] == "PENDING"
    finally:
        monkeypatch.delenv("SQUEUE_STATES")
        slurm("scancel", job)
        subprocess.run(["scontrol", "delete", "PartitionName=unseen"], check=False)


@pytest.fixture
def cluster_with_gpus(tmp_path, monkeypatch):
    """Stand-ins for a cluster with a default CPU partition and a hidden GPU one."""
    scripts = {
        "sinfo": "echo 'cpu*|(null)'; case $* in *--all*) echo 'big|gpu:a100:4(S:0-1)';; esac",
        "squeue": "case $* in *--all*) echo '7_0|PENDING|Nodes are DOWN, DRAINED';; esac",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)


@pytest.mark.parametrize(
    ("accelerator", "options", "gpus"),
    [
        ("auto", {}, None),
        ("auto", {"partition": "cpu"}, None),
        ("auto", {"partition": "big"}, 1),
        ("auto", {"partition": "cpu,big"}, 1),
        ("auto", {"additional_parameters": {"partition": "big"}}, 1),
        ("auto", {"partition": "big", "gres": "gpu:2"}, None),
        ("auto", {"partition": "big", "additional_parameters": {"gpus-per-node": 2}}, None),
        ("cpu", {"partition": "big"}, None),
        ("gpu", {}, 1),
    ],
)
def test_only_a_partition_with_gpus_is_asked_for_them(
    accelerator, options, gpus, cluster_with_gpus
):
    pytest.importorskip("submitit")
    from segexp.studies.launch.slurm import resources

    options = {"partition": None, "additional_parameters": {}} | options
    assert resources(TrainerSpec(accelerator=accelerator), options).get("gpus_per_node") == gpus


def test_hidden_partitions_are_in_the_queue(cluster_with_gpus):
    assert job_states() == {"7_0": ("PENDING", "Nodes are DOWN, DRAINED")}
