import json
import time
from pathlib import Path

import pytest

PLUGIN = Path(__file__).parent / "plugin"


@pytest.fixture(scope="session")
def quick(tiny):
    """A run of a few milliseconds a step, whatever the default recipe is."""
    return (
        *(one for one in tiny if not one.startswith(("model.depth", "trainer.validations"))),
        *("model.depth=2", "data.batch_size=4", "trainer.validations=0", "study=study"),
    )


@pytest.fixture
def probe(monkeypatch, tmp_path):
    """Arguments that bring in the user's plug-in of `plugin/`."""
    monkeypatch.syspath_prepend(PLUGIN)
    diary = f"downsampling.options.diary={tmp_path / 'diary.jsonl'}"
    return ("--config-dir", str(PLUGIN), "downsampling=probe", diary)


@pytest.fixture
def diary(tmp_path):
    """What the probe has written: an entry for each step of each rank."""
    path = tmp_path / "diary.jsonl"
    return lambda: [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("segexp.cli.study._report", lambda schedules, is_new: None)


@pytest.fixture
def planned(monkeypatch, no_report):
    """Does all that `train -m` does before the first run starts, and gives the first round."""
    from segexp import train

    jobs = []

    class Planned(Exception):
        pass

    def stop(session, runs):
        jobs[:] = [run.job for run in runs]
        raise Planned

    monkeypatch.setattr("segexp.studies.launch.launchers.LocalLauncher.start", lambda *_: None)
    monkeypatch.setattr("segexp.cli.study._Session.carry_out", stop)

    def plan(*arguments):
        with pytest.raises(Planned):
            train.main.__wrapped__(["-m", *arguments])
        return list(jobs)

    return plan


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.01)

    return wait


@pytest.fixture(scope="session")
def weights():
    """A run folder's weights, as one vector."""
    import torch

    from segexp.records.checkpoint import network_weights, read_checkpoint

    def read(folder):
        tensors = network_weights(read_checkpoint(folder.checkpoint)).values()
        return torch.cat([tensor.flatten().double() for tensor in tensors])

    return read
