import pytest
from generated_synapse import TRAIN, write_raw

from segexp.data.photos.shapes import write_shapes


@pytest.fixture(autouse=True)
def _no_imagenet(monkeypatch):
    monkeypatch.delenv("IMAGENET_ROOT", raising=False)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """8 classes, with 128 training and 40 validation images."""
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root, train_per_class=16, val_per_class=5)
    return root


@pytest.fixture(scope="session")
def narrow():
    """Hidy's U-Net at a size that trains in a moment."""
    return ("model=hidy_unet", "model.channels=4", "model.depth=3", "logger=none")


@pytest.fixture(scope="session")
def quick_pretraining(shapes, narrow):
    return (
        *narrow,
        *(f"data.root={shapes}", "data.size=24", "data.batch_size=16", "optim=adamw"),
        *("optim.lr=0.02", "data.workers=0", "trainer.accelerator=cpu", "trainer.precision=fp32"),
    )


@pytest.fixture(scope="session")
def pretraining(quick_pretraining, tmp_path_factory):
    """The RunFolder of six epochs of pretraining. Do not change it."""
    from segexp import pretrain
    from segexp.records.folders import RunFolder

    output = tmp_path_factory.mktemp("pretraining")
    assert pretrain.main([*quick_pretraining, "trainer.max_epochs=6", f"output_dir={output}"]) == 0
    return RunFolder(next(output.glob("pretrain/*/seed0-*")))


@pytest.fixture(scope="session")
def protocol(tmp_path_factory):
    """Hidy's protocol for two steps, on generated scans in Synapse's layout."""
    root = write_raw(tmp_path_factory.mktemp("synapse"), TRAIN, shape=(6, 32, 32))
    return (
        *("experiment=hidy2023", f"data.root={root}", "data.resize=40", "data.batch_size=2"),
        *("trainer.max_steps=2", "trainer.validations=0", "trainer.accelerator=cpu", "logger=none"),
    )


@pytest.fixture
def no_figures(monkeypatch):
    """They take longer to draw than these runs take to train."""
    monkeypatch.setattr("segexp.runs.results._draw", lambda *_: None)
    monkeypatch.setattr("segexp.runs.tasks.classification.draw_accuracy", lambda *_: None)
