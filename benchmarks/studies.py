"""Time a study of short runs under the local launcher, and under Hydra's basic one.

python benchmarks/studies.py [--runs 8] [--steps 40]

The runs are the default network on a small phantom (synthetic). Use a quiet machine.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from timing import stopwatch, time_python

from segexp.cli.compose import configure
from segexp.data.readers.phantom import write_phantom
from segexp.hardware import Hardware
from segexp.records.folders import run_folders
from segexp.runs.job import prepare
from segexp.runs.results import write_results
from segexp.runs.run import run


def time_study(name, arguments):
    """Wall seconds for the whole command, and its runs' summaries in the order that they ended."""
    command = ["-m", "segexp.train", "-m", *arguments, f"study={name}"]
    seconds = time_python(*command, allowed_codes=(0, 3)).seconds
    summaries = [folder.read_summary() for folder in run_folders(Path("outputs", name))]
    return seconds, sorted(summaries, key=lambda summary: summary.finished_at)


def time_scoring(arguments):
    """Seconds to score a run and write its tables and figures, warm. Also fills the caches."""
    job = prepare(configure(*arguments, "trainer.max_steps=20", "study=warm"))
    run(job)
    with stopwatch() as scoring:
        write_results(job, Hardware.choose())
    return scoring.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(SEGEXP_CACHE="cache", WANDB_MODE="offline")
        os.environ.pop("OMP_NUM_THREADS", None)
        write_phantom(Path("phantom"), training=5, testing=0)
        common = ["data=acdc", "data.root=phantom", "data.patch_size=64", "data.batch_size=8"]
        common += [f"trainer.max_steps={options.steps}", "trainer.validations=0"]
        scoring = time_scoring(common)
        study = [*common, f"seed=range({options.runs})"]

        # One at a time, so that all the time between two runs' ends belongs to one run.
        _, runs = time_study(
            "serial", [*common, "seed=range(5)", "hydra.launcher.runs_per_device=1"]
        )
        cycle = (runs[-1].finished_at - runs[0].finished_at).total_seconds() / (len(runs) - 1)
        training = sum(summary.train_seconds for summary in runs[1:]) / (len(runs) - 1)
        print(
            f"A run takes {cycle:.2f} s: {training:.2f} s of training, {scoring:.2f} s of scoring "
            f"and figures, and {cycle - training - scoring:.2f} s of all else, W&B included.",
            flush=True,
        )
        ours, _ = time_study("local", study)
        basic, _ = time_study("basic", [*study, "hydra/launcher=basic"])
        print(
            f"{options.runs} runs of {options.steps} steps, with the report: {ours:.1f} s, against "
            f"{basic:.1f} s under the basic launcher ({basic / ours:.2f} times as fast). "
            f"{runs[0].hardware}, torch {torch.__version__}."
        )


if __name__ == "__main__":
    main()
