import os
import subprocess
import sys
from pathlib import Path

import pytest

# Before torch and wandb are imported: tests share the cores, and never reach a service.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(ORT_DISABLE_TELEMETRY="1")
_ROOTS = ("ACDC_ROOT", "SYNAPSE_ROOT", "IMAGENET_ROOT")
for name in (*_ROOTS, "WANDB_API_KEY", "WANDB_PROJECT", "WANDB_ENTITY"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("SEGEXP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SEGEXP_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for all workers, apart from the user's own."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["SEGEXP_CACHE"] = str(shared / "cache")


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    """So that no test reads the developer's .env or writes to their outputs."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def small_acdc(tmp_path_factory):
    """Five training and two testing patients of the phantom, in ACDC's layout."""
    from segexp.data.readers.phantom import write_phantom

    root = tmp_path_factory.mktemp("small_acdc")
    write_phantom(root, training=5, testing=2)
    return root


@pytest.fixture(scope="session")
def tiny(small_acdc):
    """Overrides for a run that takes about a second. Add `trainer.max_steps`."""
    return (
        *("data=acdc", f"data.root={small_acdc}", "data.patch_size=48", "data.spacing_mm=3"),
        *("model.channels=8", "model.depth=3", "optim.lr=0.02", "logger=none"),
        *("trainer.validations=1", "trainer.validation_cases=1", "trainer.accelerator=cpu"),
    )


@pytest.fixture(scope="session")
def trained_run(tiny, tmp_path_factory):
    """The RunFolder of a small run that has learned something. Do not change it."""
    import segexp

    output = tmp_path_factory.mktemp("trained_run")
    return segexp.fit(*tiny, "trainer.max_steps=150", "test=true", f"output_dir={output}")


@pytest.fixture(scope="session")
def segexp_process():
    """Run `segexp ARGUMENTS` as users do. It costs seconds of imports, so prefer `verb.main`."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "segexp", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    return run
