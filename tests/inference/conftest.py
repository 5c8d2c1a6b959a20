import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from segexp.models.build import build_network
from segexp.records.checkpoint import read_checkpoint
from segexp.records.folders import RunFolder
from segexp.specs.data import Plan
from segexp.specs.train import TrainSpec


@pytest.fixture
def scan(small_acdc):
    """A phantom scan that `trained_run` has not seen."""
    return small_acdc / "testing" / "patient006" / "patient006_frame01.nii.gz"


@pytest.fixture
def stored():
    """The array in a NIfTI file, read without segexp."""
    return lambda path: np.asarray(nib.load(path).dataobj)


@pytest.fixture
def altered_run(trained_run, tmp_path):
    """Make a copy of `trained_run` with another plan, record or config, at no cost in training.

    With `config`, the network is built anew and keeps its random weights.
    """

    def make(name="altered", plan=(), config=None, **record):
        run = RunFolder(tmp_path / name)
        run.checkpoint.parent.mkdir(parents=True)
        shutil.copy(trained_run.summary, run.summary)
        checkpoint = read_checkpoint(trained_run.checkpoint)
        own = checkpoint["segexp"]
        own["plan"].update(plan)
        own.update(record)
        if config is not None:
            own["config"] = {"model": {"depth": 2, "channels": 4}} | config
            spec = TrainSpec.parse(own["config"])
            weights = build_network(spec, Plan.parse(own["plan"]), spec.seed).state_dict()
            checkpoint["state_dict"] = {f"network.{key}": value for key, value in weights.items()}
        torch.save(checkpoint, run.checkpoint)
        return run.path

    return make
