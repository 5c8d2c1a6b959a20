"""Error rates, coverage and power of the shipped statistics, on simulated studies.

    python benchmarks/statistics_simulation.py [--studies 2000] [--only seed=auto] [--csv FOLDER]

All scores are synthetic; simulation/scores.py draws them.
"""

import argparse
import itertools
import time
from pathlib import Path

import pandas as pd
from simulation import designs, rates
from simulation.scores import EFFECTS, NOISES, PATIENTS_AND_FOLDS, SEEDS, shifts_for

SIZES = [{"patients": patients, "folds": folds} for patients, folds in PATIENTS_AND_FOLDS]
WITH_SEEDS = [{"seeds": seeds} | size for seeds in SEEDS for size in SIZES]
CURVES = rates.ALIKE | rates.APART


def with_curves(names):
    sizes = [{"patients": 20, "folds": 1}, {"patients": 100, "folds": 5}]
    return [{"curve": name} | size for name in names for size in sizes]


# Each design's simulation, and its settings for each kind of noise.
DESIGNS = {
    "fixed seeds": (designs.fixed_seeds, WITH_SEEDS),
    "seed=auto": (designs.automatic_seeds, SIZES),
    "main effects": (designs.main_effects, WITH_SEEDS),
    "classes": (designs.classes, WITH_SEEDS),
    "tuning, identical variants": (rates.tuning, with_curves(rates.ALIKE)),
    "tuning, different best rates": (rates.tuning, with_curves(rates.APART)),
    "best against best": (rates.best_against_best, with_curves(list(CURVES)[:-1])),
}


def simulate(design, studies):
    """A row for each setting, indexed by it."""
    function, settings = DESIGNS[design]
    shifts = {name: shifts_for(noise, (0, *EFFECTS)) for name, noise in NOISES.items()}
    rows = []
    for name, setting in itertools.product(NOISES, settings):
        arguments = setting | ({"curve": CURVES[setting["curve"]]} if "curve" in setting else {})
        shares = function(NOISES[name], shifts[name], **arguments, studies=studies, seed=len(rows))
        rows.append({"noise": name} | setting | shares)
    return pd.DataFrame(rows).set_index(["noise", *settings[0]])


def show(design, results):
    errors = [c for c in results if c.startswith(("false", "naive", "winner", "unqualified"))]
    worst = dict.fromkeys(errors, "max") | {c: "min" for c in results if c.startswith("coverage")}
    print(f"\n{design}: the worst of each noise's settings, and the mean of all {len(results)}")
    table = results.groupby("noise", sort=False).agg(worst)
    table.loc["mean"] = results[list(worst)].mean()
    print(table.round(3).to_string())
    if others := [column for column in results if column not in worst]:
        print(f"\n{design}: power under typical noise")
        print(results.loc["typical", others].round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000, help="for each setting")
    parser.add_argument("--only", choices=DESIGNS)
    parser.add_argument("--csv", type=Path, help="a folder for every setting's figures")
    arguments = parser.parse_args()
    for design in [arguments.only] if arguments.only else DESIGNS:
        results = simulate(design, arguments.studies)
        show(design, results)
        if arguments.csv:
            results.to_csv(arguments.csv / f"{design}.csv")
    print(f"\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
