import numpy as np
import pytest

import segexp
from segexp.records.tables import read_table
from segexp.training.callbacks.monitor import has_collapsed, has_stalled

pytestmark = pytest.mark.usefixtures("no_figures")

STEPS = np.arange(100, 10_001, 100)


def first_stall(losses, **validated):
    """The step at which a run is first in doubt. It is validated at each quarter."""
    rows = [
        {"step": step, "loss": loss} | ({} if step % 2500 else validated)
        for step, loss in zip(STEPS, losses, strict=True)
    ]
    stalls = (row["step"] for end, row in enumerate(rows, 1) if has_stalled(rows[:end], STEPS[-1]))
    return next(stalls, None)


@pytest.mark.parametrize("seed", range(5))
def test_a_dead_run_is_told_from_a_slow_starter(seed):
    noise = np.random.default_rng(seed).normal(0, 0.005, len(STEPS))
    dead = 0.6 + 0.3 * np.exp(-STEPS / 100) + noise
    assert 2500 <= first_stall(dead, val_constant=1) <= 3000
    assert first_stall(dead * (1 - 0.2 * STEPS / 10_000), val_constant=1) is None
    late_start = np.where(STEPS < 2200, 0.9, 0.9 - STEPS / 15_000) + noise
    assert first_stall(late_start, val_constant=1) is None


def test_a_plateau_is_no_fault_in_a_run_that_has_learned():
    flat = np.full(len(STEPS), 0.1)
    assert first_stall(flat, val_constant=0, val_mean_dice=0.8) is None
    assert first_stall(flat, val_constant=0, val_mean_dice=0.01) == 2500


@pytest.mark.parametrize(("steps", "collapsed"), [(3, False), (40, True)])
def test_a_few_batches_losses_do_not_show_a_collapse(steps, collapsed):
    history = [{"step": 1, "loss": 1.12}, {"step": steps, "loss": 1.43}]
    assert has_collapsed(history, constant=True) == collapsed


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_a_learning_rate_of_10_diverges_or_collapses(optim, tiny):
    run = segexp.fit(*tiny, f"optim={optim}", "optim.lr=10", "trainer.max_steps=40")
    assert run.read_summary().status in ("diverged", "collapsed")


def test_a_collapsed_run_ends_early_and_records_its_lost_classes(protocol, narrow):
    choices = ("model.norm=none", "optim.lr=100", "data.resize=16", "trainer.max_steps=800")
    run = segexp.fit(*protocol, *narrow, *choices, "loss=hidy_dice")
    summary = run.read_summary()
    assert summary.status == "collapsed" and summary.steps <= 600
    assert read_table(run.history).val_constant.iloc[-1] == 1
    assert len(summary.scores["val"].never_predicted) >= 7
