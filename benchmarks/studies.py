"""Time whole studies, report included. Use a quiet machine.

python benchmarks/studies.py --acdc ACDC [KEY=VALUE ...]    15 default runs: 3 variants, 5 seeds
python benchmarks/studies.py                                what a run costs outside its steps

The second trains the default network for a few steps on a small phantom, which is synthetic.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

from timing import stopwatch, time_python

from segexp.records.folders import run_folders


def time_study(name, *arguments):
    """The whole command's timing, and its runs' summaries in the order that they ended."""
    command = ["-m", "segexp.train", "-m", *arguments, f"output_dir={name}", "study=study"]
    timing = time_python(*command, allowed_codes=(0, 3))
    summaries = [folder.read_summary() for folder in run_folders(Path(name, "study"))]
    return timing, sorted(summaries, key=lambda summary: summary.finished_at)


def fifteen_runs(acdc, overrides):
    sweep = ("downsampling=maxpool,conv,conv_channel", "seed=range(5)")
    timing, runs = time_study("fifteen", "data=acdc", f"data.root={acdc}", *sweep, *overrides)
    since_first, since_last = (time.time() - runs[i].finished_at.timestamp() for i in (0, -1))
    print(
        f"{len(runs)} runs of {runs[0].steps} steps and their report: {timing.seconds:.1f} s on "
        f"{runs[0].hardware}. The first ended after {timing.seconds - since_first:.1f} s, and the "
        f"last after {timing.seconds - since_last:.1f}. A run's steps took "
        f"{fmean(run.train_seconds for run in runs):.1f} s. "
        f"Mean Dice {fmean(run.scores['val'].mean_dice for run in runs):.4f}."
    )


def time_scoring(arguments):
    """Seconds to score a run and write its tables and figures, warm. Also fills the caches."""
    from segexp.cli.compose import configure
    from segexp.hardware import Hardware
    from segexp.runs.job import prepare
    from segexp.runs.results import write_results
    from segexp.runs.run import run

    job = prepare(configure(*arguments, "study=warm"))
    run(job)
    with stopwatch() as scoring:
        write_results(job, Hardware.choose())
    return scoring.seconds


def short_runs(overrides):
    from segexp.data.readers.phantom import write_phantom

    write_phantom(Path("phantom"), training=5, testing=0)
    common = ["data=acdc", "data.root=phantom", "data.patch_size=64", "data.batch_size=8"]
    common += ["trainer.max_steps=40", "trainer.validations=0", *overrides]
    scoring = time_scoring(common)
    # One at a time, so that all the time between two runs' ends belongs to one run.
    _, runs = time_study("serial", *common, "seed=range(5)", "hydra.launcher.runs_per_device=1")
    cycle = (runs[-1].finished_at - runs[0].finished_at).total_seconds() / (len(runs) - 1)
    training = fmean(run.train_seconds for run in runs[1:])
    print(
        f"A run takes {cycle:.2f} s: {training:.2f} s of training, {scoring:.2f} s of scoring "
        f"and figures, and {cycle - training - scoring:.2f} s of all else, W&B included.",
        flush=True,
    )
    ours, _ = time_study("local", *common, "seed=range(8)")
    basic, _ = time_study("basic", *common, "seed=range(8)", "hydra/launcher=basic")
    print(
        f"8 runs of 40 steps and their report: {ours.seconds:.1f} s, against {basic.seconds:.1f} s "
        f"under the basic launcher ({runs[0].hardware})."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--acdc", type=os.path.abspath)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["WANDB_MODE"] = "offline"
        os.environ.setdefault("SEGEXP_CACHE", f"{scratch}/cache")
        os.environ.pop("OMP_NUM_THREADS", None)
        if options.acdc:
            fifteen_runs(options.acdc, options.overrides)
        else:
            short_runs(options.overrides)


if __name__ == "__main__":
    main()
