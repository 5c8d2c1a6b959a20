"""Time to a mean Dice of 0.89 on ACDC's fold 0: the default recipe against tuned monai_peer.py.

python benchmarks/race.py ACDC                              both ladders, then both times
python benchmarks/race.py ACDC --ours 430 --peer 1650       budgets that are known: only the times

Both rates decay to zero, so each budget is a whole run. A ladder trains each of its budgets with
three seeds, and interpolates where their mean reaches the target. One whole command is then timed
at that budget, with nothing cached. Only that part needs a quiet machine.
"""

import argparse
import math
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from timing import time_peer, time_python

from segexp.records.folders import RunFolder, run_folders

TARGET_DICE = 0.89
SEEDS = (0, 1, 2)


def train(options, *overrides):
    data = ("data=acdc", f"data.root={options.acdc}", *options.set)
    # The peer scores only its final weights too.
    return time_python("-m", "segexp.train", *data, "trainer.validations=0", *overrides)


def peer(options, steps, seed=0):
    recipe = ("--tuned", "--lr", options.peer_lr, "--steps", steps, "--seed", seed)
    return time_peer("--acdc", options.acdc, *recipe)


def our_ladder(options):
    budgets, seeds = (",".join(map(str, values)) for values in (options.ours, SEEDS))
    sweep = (f"trainer.max_steps={budgets}", f"seed={seeds}")
    train(options, "-m", *sweep, "study=ladder", "logger=none")
    runs = [folder.read_summary() for folder in run_folders(Path("outputs/ladder"))]
    return {n: [r.scores["val"].mean_dice for r in runs if r.steps == n] for n in options.ours}


def peer_ladder(options):
    return {n: [peer(options, n, seed)["dice"] for seed in SEEDS] for n in options.peer}


def crossing(name, ladder):
    """The steps at which the seeds' mean first reaches the target, linear in their logarithm."""
    for steps, scores in ladder.items():
        each = ", ".join(f"{dice:.4f}" for dice in scores)
        print(f"{name}, {steps} steps: Dice {fmean(scores):.4f} ({each})")
    means = sorted((steps, fmean(scores)) for steps, scores in ladder.items())
    for (fewer, below), (more, above) in pairwise(means):
        if below < TARGET_DICE <= above:
            return math.ceil(fewer * (more / fewer) ** ((TARGET_DICE - below) / (above - below)))
    sys.exit(f"{name}: give budgets on both sides of Dice {TARGET_DICE}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("acdc", type=os.path.abspath)
    parser.add_argument("--ours", type=int, nargs="+", default=(300, 400, 550), metavar="STEPS")
    parser.add_argument("--peer", type=int, nargs="+", default=(1600, 1900, 2400), metavar="STEPS")
    parser.add_argument("--peer-lr", type=float, default=6e-3)
    parser.add_argument("--set", nargs="+", default=(), metavar="KEY=VALUE", help="for segexp")
    parser.add_argument("--untimed", action="store_true", help="stop after the ladders")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(WANDB_MODE="offline", SEGEXP_CACHE=f"{scratch}/ladders")
        ours = crossing("segexp", our_ladder(options)) if options.ours[1:] else options.ours[0]
        theirs = crossing("MONAI", peer_ladder(options)) if options.peer[1:] else options.peer[0]
        print(f"Steps to Dice {TARGET_DICE}: segexp {ours}, tuned MONAI {theirs}")
        if options.untimed:
            return
        os.environ["SEGEXP_CACHE"] = f"{scratch}/cold"
        timing = train(options, f"trainer.max_steps={ours}")
        run = RunFolder(Path(timing.last_line.removeprefix("Run folder: "))).read_summary()
        dice = run.scores["val"].mean_dice
        print(f"segexp: {timing.seconds:.1f} s, {run.train_seconds:.1f} in steps; Dice {dice:.4f}")
        result = peer(options, theirs)  # second, so that it does not pay for segexp's survey
        print(f"Tuned MONAI: {result['seconds']:.1f} s; Dice {result['dice']:.4f}")
        print(f"segexp is {result['seconds'] / timing.seconds:.2f} times as fast ({run.hardware})")


if __name__ == "__main__":
    main()
