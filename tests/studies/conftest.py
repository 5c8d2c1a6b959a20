import copy
import importlib
import json
import sys
import time
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from segexp.cli import study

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
    diary = f"downsampling.options.diary={tmp_path}"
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


@pytest.fixture(scope="session")
def write_blobs():
    """Writes a synthetic `data=folder` dataset, so small that a run takes a tenth of a second."""
    import nibabel as nib
    import numpy as np

    def write(root, seed=0, cases=10, empty=()):
        rows, columns = np.mgrid[:24, :24]
        for number in range(cases):
            rng = np.random.default_rng([seed, number])
            row, column, radius = *rng.uniform(8, 16, 2), rng.uniform(4, 7)
            disc = (np.hypot(rows - row, columns - column) < radius) * (number not in empty)
            labels = np.repeat(disc[..., None], 3, axis=2).astype(np.uint8)
            image = (100 + 50 * labels + rng.normal(0, 20, labels.shape)).astype(np.float32)
            for kind, array in (("images", image), ("labels", labels)):
                Path(root, kind).mkdir(parents=True, exist_ok=True)
                nifti = nib.Nifti1Image(array, np.diag([1.0, 1, 5, 1]))
                nib.save(nifti, Path(root, kind, f"case{number}.nii.gz"))
        return Path(root)

    return write


@pytest.fixture(scope="session")
def edit_labels():
    """Shifts one case's labels by a pixel."""
    import nibabel as nib
    import numpy as np

    def edit(root, case):
        stored = nib.load(path := Path(root, "labels", f"{case}.nii.gz"))
        nib.save(nib.Nifti1Image(np.roll(np.asarray(stored.dataobj), 1, 0), stored.affine), path)

    return edit


@pytest.fixture
def blobs(write_blobs, monkeypatch):
    """Overrides for runs on such a dataset in `blobs/`. They draw no figures."""
    write_blobs("blobs")
    monkeypatch.setattr("segexp.runs.results._draw", lambda *_: None)
    return (
        *("data=folder", "data.root=blobs", "data.batch_size=4", "data.context=0"),
        *("model.depth=2", "model.channels=4", "model.deep_supervision=0", "stem=conv"),
        *("augment=none", "init.heads=scheme", "optim=adam", "logger=none"),
        *("trainer.max_steps=8", "trainer.validations=0", "trainer.accelerator=cpu"),
        "trainer.precision=fp32",
    )


@pytest.fixture
def composing_once(monkeypatch):
    """Hydra takes longer over a config than these runs take to train, and commands repeat."""
    load, configs = ConfigLoaderImpl.load_configuration, {}

    def remembered(loader, config_name, overrides, run_mode, *arguments, **options):
        key = (*overrides, run_mode)
        if key not in configs:
            configs[key] = load(loader, config_name, overrides, run_mode, *arguments, **options)
        return copy.deepcopy(configs[key])

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", remembered)


@pytest.fixture
def run_study(blobs, composing_once, monkeypatch):
    """`train -m` on the blobs, in this process and without the page. Gives what it worked on."""
    from segexp import train
    from segexp.studies.launch import launchers

    attempt, report, worked = launchers.attempt, study._report, []

    def watched(job, on_progress):
        worked.append(job)
        return attempt(job, on_progress)

    def run(*arguments, page=False):
        worked.clear()
        monkeypatch.setattr(study, "_report", report if page else lambda *_, **__: None)
        keys = {argument.partition("=")[0] for argument in arguments}
        shared = [one for one in blobs if one.partition("=")[0] not in keys]
        arguments = [one for one in arguments if not one.endswith("=")]  # these only take one away
        assert train.main.__wrapped__(["-m", "hydra/launcher=basic", *shared, *arguments]) in (0, 3)
        return list(worked)

    monkeypatch.setattr(launchers, "attempt", watched)
    return run


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Writes a user's module. As for a new process, none of those written stays imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in written]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write(file, text):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
        written.add(Path(file).parts[0].removesuffix(".py"))
        forget()

    yield write
    forget()


@pytest.fixture
def gain(write_module):
    """`downsampling=own_pool:Pool` multiplies by a number in another module, which this sets."""
    write_module(
        "own_pool.py",
        "from segexp.models.sampling import AvgPool\n\n\n"
        "class Pool(AvgPool):\n"
        "    def forward(self, x):\n"
        "        from own_helper import GAIN\n\n"
        "        return super().forward(x) + GAIN * x[..., ::2, ::2]\n",
    )

    def set_gain(value):
        write_module("own_helper.py", f"GAIN = {value}\n")

    set_gain(1)
    return set_gain
