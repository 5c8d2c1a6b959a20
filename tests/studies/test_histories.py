"""Whatever has befallen a study, its command leaves it as a fresh one with today's settings.

SEGEXP_TEST_HISTORIES=30 plays that many longer histories.
"""

import os
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

from segexp.records.damage import damaged_records
from segexp.records.folders import RunFolder
from segexp.reporting.scores import load_scores
from segexp.reporting.study import load_study
from segexp.reporting.verdicts.findings import examine
from segexp.specs.report import ReportSpec

LONG = int(os.environ.get("SEGEXP_TEST_HISTORIES", 0))
POOLS = ("maxpool", "own_pool:Pool", "avgpool", "conv")
RECORDS = ("summary", "cases", "history", "checkpoint", "config")
STUDY = Path("outputs/study")
EVENTS = (
    *("add_seed", "add_variant", "edit_sweep", "edit_helper", "edit_labels"),
    *("move_data", "damage_run", "damage_study", "change_scoring", "copy_variant"),
)


class History:
    def __init__(self, seed, run_study, gain, edit_labels):
        self.random, self.run_study = random.Random(seed), run_study
        self.set_gain, self.shift_labels = gain, edit_labels
        self.pools, self.seeds, self.root = list(POOLS[:2]), [0, 1], Path("blobs")
        self.rate, self.gain, self.label_edits, self.filtered = 0.02, 1, 0, False
        self.fresh, self.commands = {}, 0

    # Each event says whether the runs that counted before it must all count after it.
    def add_seed(self):
        self.seeds.append(len(self.seeds))
        return True

    def add_variant(self):
        self.pools = list(POOLS[: len(self.pools) + 1])
        return True

    def edit_sweep(self):
        self.rate = self.random.choice([rate for rate in (0.01, 0.02, 0.04) if rate != self.rate])

    def edit_helper(self):
        self.gain = 3 - self.gain
        self.set_gain(self.gain)

    def edit_labels(self):
        self.label_edits += 1
        self.shift_labels(self.root, f"case{self.random.randrange(10)}")

    def move_data(self):
        self.root = Path(shutil.move(self.root, f"moved{self.commands}"))
        return True

    def change_scoring(self):
        self.filtered = not self.filtered

    def damage_run(self):
        folder = self.random.choice(load_study(STUDY).runs).folder
        self._damage(getattr(folder, self.random.choice(RECORDS)))

    def damage_study(self):
        self._damage(STUDY / "study.json")

    def copy_variant(self):
        variant = self.random.choice(load_study(STUDY).runs).folder.path.parent
        shutil.copytree(variant, f"{variant} copy {self.commands}")
        return True

    def _damage(self, file):
        content = file.read_bytes() if file.exists() else b""
        file.unlink(missing_ok=True)
        if self.random.random() < 0.7:
            file.write_bytes(self.random.choice([content[: len(content) // 2], b"", b"\xff\0"]))

    def command(self, pools, seeds, output="outputs"):
        self.commands += 1
        Path("own.yaml").write_text(
            f"axes: {{downsampling: {self.pools}}}\nfixed: {{optim.lr: {self.rate}}}\n"
            "baseline: {downsampling: maxpool}"
        )
        self.run_study(
            *("sweeps=own", "study=study", f"output_dir={output}", f"data.root={self.root}"),
            f"downsampling={','.join(pools)}",
            f"seed={','.join(map(str, seeds))}",
            f"scoring.largest_component={self.filtered}",
        )
        return load_study(Path(output, "study"))

    def fresh_study(self):
        state = (*self.pools, *self.seeds, self.rate, self.gain, self.label_edits, self.filtered)
        if state not in self.fresh:
            self.fresh[state] = self.command(self.pools, self.seeds, f"fresh{self.commands}")
        return self.fresh[state]


def scores(study):
    return {(r.summary.variant, r.summary.seed): r.folder.cases.read_text() for r in study.runs}


def verdict_table(study):
    table = examine(load_scores(study, "val"), ReportSpec(study="study")).verdicts
    return table.sort_values("variant", ignore_index=True)


@pytest.mark.parametrize("seed", range(LONG or 1))
def test_a_study_with_any_history_gives_the_verdicts_of_a_fresh_one(
    seed, run_study, gain, edit_labels
):
    history = History(seed, run_study, gain, edit_labels)
    chance = history.random
    study = history.command(history.pools, history.seeds)
    assert len(set(scores(study).values())) == 4, "the scores must tell the runs apart"
    events = chance.choices(EVENTS, k=10) if LONG else chance.sample(EVENTS, 5)
    for number, event in enumerate(events):
        story, before = events[: number + 1], scores(study)
        keeps_all = getattr(history, event)()
        fresh = history.fresh_study()

        if chance.random() < 0.5:  # a command for one run, which must not let stale ones in
            pool, one = chance.choice(history.pools), chance.choice(history.seeds)
            part = scores(history.command([pool], [one]))
            assert (f"downsampling={pool}", one) in part, story
            assert part.items() <= scores(fresh).items(), story
            assert not keeps_all or before.items() <= part.items(), story

        study = history.command(history.pools, history.seeds)
        assert scores(study) == scores(fresh), story
        pd.testing.assert_frame_equal(verdict_table(study), verdict_table(fresh), obj=str(story))
        assert not study.pending, story
        for run in study.record.runs:
            assert damaged_records(RunFolder(STUDY / run.folder)) == [], story
