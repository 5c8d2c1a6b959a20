"""The public module and DataModules in Lightning's own Trainer, together and apart."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from generated_synapse import write_raw
from monai.losses import DiceCELoss
from monai.networks import nets
from pytorch_lightning import callbacks
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import segexp
from segexp import ACDCDataModule, SegmentationModule, UserError

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
SMALL = {"patch_size": 48, "spacing_mm": 3, "batch_size": 8}
SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture
def data(small_acdc):
    return ACDCDataModule(small_acdc, **SMALL)


def monai_network(in_channels=3, classes=4):
    torch.manual_seed(0)
    return nets.UNet(2, in_channels, classes, (8, 16, 16), (2, 2), norm="batch")


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "accelerator": "cpu", "num_sanity_val_steps": 0}
    return pl.Trainer(**quiet | options)


def vector(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


def discs(count=8, axes=2):
    """A user's own samples: a bright box, which is class 1."""
    labels = torch.zeros(count, *[16] * axes, dtype=torch.long)
    for index, label in enumerate(labels):
        label[(slice(index, index + 6),) * axes] = 1
    noise = torch.randn(labels.shape, generator=torch.Generator().manual_seed(0))
    return (labels + 0.1 * noise)[:, None], labels


def test_the_data_are_described_at_once_and_batches_are_dicts(data):
    assert (data.in_channels, data.num_classes) == (3, 4)
    batch = next(iter(data.train_dataloader()))
    assert batch["image"].shape == (8, 3, 48, 48)
    assert (batch["label"].shape, batch["label"].dtype) == ((8, 1, 48, 48), torch.int64)
    assert batch["label"].unique().tolist() == [0, 1, 2, 3]
    assert len(list(data.train_dataloader())) == len(data.train_dataloader())
    case = next(iter(data.val_dataloader()))
    assert case["image"].shape[2:] == case["label"].shape[2:]
    assert case["case"].startswith("patient")


def test_the_other_data_modules_and_their_mistakes(tmp_path):
    write_raw(tmp_path / "synapse")
    assert segexp.SynapseDataModule(tmp_path / "synapse", context=0).num_classes == 9
    for index, pair in enumerate(zip(*discs(5, axes=3), strict=True)):
        for folder, array in zip(("images", "labels"), pair, strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            volume = nib.Nifti1Image(array.squeeze().float().numpy(), np.eye(4))
            nib.save(volume, tmp_path / folder / f"c{index}.nii.gz")
    folder = segexp.FolderDataModule(tmp_path, fold=1, augment={"name": "strong", "zoom": 1})
    assert (folder.num_classes, folder.augment.zoom, folder.augment.elastic) == (2, 1, 0.05)
    with pytest.raises(UserError, match="contxt"):
        segexp.FolderDataModule(tmp_path, contxt=0)


def test_only_a_new_batch_norm_takes_its_first_batch_whole():
    images, labels = torch.rand(4, 1, 8, 8) / 100, torch.randint(2, (4, 8, 8))
    new, trained = torch.nn.BatchNorm2d(1), torch.nn.BatchNorm2d(1)
    trained.running_var.fill_(5)
    network = torch.nn.Sequential(new, trained, torch.nn.Conv2d(1, 2, 1))
    batches = torch.utils.data.DataLoader([(images, labels)], batch_size=None)
    trainer(max_steps=1).fit(SegmentationModule(network, optim="sgd"), batches)
    assert float(new.running_var) == pytest.approx(float(images.var()), rel=1e-4)
    assert 4.5 < float(trained.running_var) < 4.7
    assert new.momentum == trained.momentum == 0.1


def test_a_fit_logs_checkpoints_and_scores_as_the_command_line_does(data, small_acdc):
    best = callbacks.ModelCheckpoint(monitor="val/mean_dice", mode="max")
    fitter = trainer(
        max_steps=120,
        check_val_every_n_epoch=5,
        log_every_n_steps=10,
        logger=CSVLogger("logs"),
        callbacks=[best, callbacks.LearningRateMonitor("step")],
        enable_checkpointing=True,
    )
    fitter.fit(SegmentationModule(monai_network(), optim={"lr": 0.03}), data)
    assert fitter.global_step == 120
    logged = pd.read_csv(next(Path("logs").rglob("metrics.csv")))
    losses, rates = logged["train/loss"].dropna(), logged["lr-Muon/pg1"].dropna()
    assert losses.iloc[-1] < losses.iloc[0] / 2
    assert rates.is_monotonic_decreasing and rates.iloc[-1] < 0.001 < 0.025 < rates.iloc[0]
    assert logged["val/mean_dice"].max() == pytest.approx(float(best.best_model_score))
    assert best.best_model_score > 0.4

    path = best.best_model_path
    assert torch.load(path, weights_only=True)["state_dict"].keys() == {
        f"network.{name}" for name in monai_network().state_dict()
    }
    loaded = SegmentationModule.load_from_checkpoint(path, network=monai_network())
    again = ACDCDataModule.load_from_checkpoint(path)
    (scores,) = trainer().validate(loaded, again, verbose=False)
    assert scores["val/mean_dice"] == pytest.approx(float(best.best_model_score))

    (tested,) = trainer().test(loaded, data, verbose=False)
    segmenter, dice = segexp.load_run(path, network=monai_network()), []
    scans = sorted(small_acdc.glob("testing/*/*_frame??.nii.gz"))
    for scan, predicted in zip(scans, trainer().predict(loaded, data), strict=True):
        assert np.mean(predicted == segmenter.predict(scan)) > 0.998
        truth = nib.load(str(scan).replace(".nii", "_gt.nii")).get_fdata()
        dice.append(segexp.score(predicted, truth)["dice"])
    assert tested["test/mean_dice"] == pytest.approx(np.mean(dice), abs=1e-5)
    for load in (segexp.load_run, SegmentationModule.load_from_checkpoint):
        with pytest.raises(UserError, match="network="):
            load(path)


def test_our_own_networks_load_without_being_passed(data, trained_run, small_acdc):
    fitter = trainer(max_steps=2)
    fitter.fit(module := SegmentationModule(segexp.UNet(3, 4, depth=2, channels=4)), data)
    fitter.save_checkpoint("unet.ckpt")
    assert torch.equal(vector(SegmentationModule.load_from_checkpoint("unet.ckpt")), vector(module))
    assert torch.equal(vector(segexp.load_run("unet.ckpt").network), vector(module))
    from_a_run = SegmentationModule.load_from_checkpoint(trained_run.checkpoint)
    assert torch.equal(vector(from_a_run), vector(segexp.load_run(trained_run.path).network))
    with pytest.raises(UserError, match=r"UNet\(in_channels=3, classes=4\)"):
        trainer(max_steps=1).fit(SegmentationModule(segexp.UNet(depth=2, channels=4)), data)


def test_early_stopping_stops(data):
    stop = callbacks.EarlyStopping("val/mean_dice", min_delta=1, patience=1, mode="max")
    fitter = trainer(max_epochs=50, callbacks=stop)
    fitter.fit(SegmentationModule(monai_network()), data)
    assert fitter.global_step == 2 * len(data.train_dataloader())


def test_weight_averaging_leaves_the_mean_of_the_steps(data):
    seen = []
    watch = callbacks.LambdaCallback(on_train_batch_end=lambda _, m, *__: seen.append(vector(m)))
    module = SegmentationModule(monai_network())
    trainer(max_steps=5, callbacks=[watch, callbacks.WeightAveraging()]).fit(module, data)
    torch.testing.assert_close(vector(module), torch.stack(seen).mean(0))
    assert not torch.allclose(vector(module), seen[-1])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_clipping_bounds_the_step(data, precision):
    network, sgd = monai_network(), {"name": "sgd", "lr": 1, "warmup": 0, "weight_decay": 0}
    start = vector(network)
    options = {"max_steps": 1, "gradient_clip_val": 0.01, "precision": precision}
    trainer(**options).fit(SegmentationModule(network, optim=sgd), data)
    assert float(torch.dist(vector(network), start)) == pytest.approx(0.01, rel=0.01)


def test_accumulated_batches_make_the_step_of_one_large_one():
    def stepped(batch_size, **options):
        torch.manual_seed(0)
        network = torch.nn.Conv2d(1, 2, 3, padding=1)
        loader = DataLoader(TensorDataset(*discs()), batch_size)
        trainer(max_steps=1, **options).fit(SegmentationModule(network, "ce", SGD), loader)
        return vector(network)

    torch.testing.assert_close(stepped(2, accumulate_grad_batches=4), stepped(8))
    assert not torch.allclose(stepped(2), stepped(8))


def test_a_resume_in_mid_epoch_goes_on_with_the_next_batch(small_acdc):
    def fitted(resume_from=None):
        keep = callbacks.ModelCheckpoint("kept", "{step}", every_n_train_steps=3, save_top_k=-1)
        module, data = SegmentationModule(monai_network()), ACDCDataModule(small_acdc, **SMALL)
        fitter = trainer(max_steps=10, callbacks=keep, enable_checkpointing=True)
        fitter.fit(module, data, ckpt_path=resume_from)
        return vector(module)

    assert torch.equal(fitted(), fitted("kept/step=3.ckpt"))


def test_our_data_train_a_users_module(data):
    class Own(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss = monai_network(), DiceCELoss(to_onehot_y=True, softmax=True)

        def training_step(self, batch):
            return self.loss(self.net(batch["image"]), batch["label"])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    module = Own()
    (before,) = trainer().validate(module, data, verbose=False)
    trainer(max_steps=30, limit_val_batches=0).fit(module, data)
    assert trainer().validate(module, data, verbose=False)[0]["loss"] < 0.7 * before["loss"]


@pytest.mark.parametrize(
    ("axes", "as_batch", "loss"),
    [
        (2, lambda image, label: (image, label), "dice_ce"),
        (2, lambda image, label: {"image": image, "label": label[None].float()}, F.cross_entropy),
        (2, lambda image, label: (image, F.one_hot(label, 2).movedim(-1, 0)), "dice"),
        (3, lambda image, label: (image, label), DiceCELoss(to_onehot_y=True, softmax=True)),
    ],
)
def test_our_module_trains_on_a_users_loader(axes, as_batch, loss):
    torch.manual_seed(0)
    images, labels = discs(axes=axes)
    loader = DataLoader(list(map(as_batch, images, labels, strict=True)), 4)
    network = nets.UNet(axes, 1, 2, (4, 8), (2,), norm="batch")
    module, fitter = SegmentationModule(network, loss, {"lr": 0.05}), trainer(max_steps=60)
    fitter.fit(module, loader)
    (scores,) = fitter.validate(module, loader, verbose=False)
    predicted = torch.cat(fitter.predict(module, loader))
    overlap, total = ((part).flatten(1).sum(1) for part in (predicted & labels, predicted + labels))
    assert scores["val/mean_dice"] == pytest.approx(float((2 * overlap / total).mean()))
    assert scores["val/mean_dice"] > 0.8


@pytest.mark.parametrize(
    ("outputs", "value", "message"),
    [
        (2, 2, "A label is 2, but the network has 2 outputs"),
        (2, 255, "A label is 255"),
        (2, 1 / 255, "A label is 0.0039"),
        (1, 1, "an output for the background"),
    ],
)
def test_labels_that_do_not_fit_the_outputs_are_named(outputs, value, message):
    images, labels = discs()
    loader = DataLoader(TensorDataset(images, value * labels[:, None]), 4)
    with pytest.raises(UserError, match=message):
        trainer(max_steps=1).fit(SegmentationModule(torch.nn.Conv2d(1, outputs, 1)), loader)


def test_ignored_pixels_have_no_say_in_the_gradient():
    images, labels = discs()
    labels[:, 8:] = 255
    module = SegmentationModule(torch.nn.Conv2d(1, 2, 1), ignore_index=255)
    (gradient,) = torch.autograd.grad(module.batch_loss((images.requires_grad_(), labels)), images)
    assert gradient[:, :, :8].all() and not gradient[:, :, 8:].any()


RANKS = """
import json, sys
import pytorch_lightning as pl
import segexp

if __name__ == "__main__":
    small = {"patch_size": 48, "spacing_mm": 3, "validation_cases": 3, "folds": 2}
    data = segexp.ACDCDataModule(sys.argv[1], **small)
    module = segexp.SegmentationModule.load_from_checkpoint(sys.argv[2], optim={"lr": 1e-4})
    options = {"max_epochs": 1, "callbacks": pl.callbacks.ModelCheckpoint(".", "two")}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", **options)
    trainer.fit(module, data)
    print(json.dumps(float(trainer.callback_metrics["val/mean_dice"])))
"""


def test_two_ranks_score_as_one_does(small_acdc, trained_run, monkeypatch):
    """Three cases do not divide between two ranks, so one is given twice."""
    for name, value in {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-c", RANKS, small_acdc, trained_run.checkpoint]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    module = SegmentationModule.load_from_checkpoint("two.ckpt")
    data = ACDCDataModule.load_from_checkpoint("two.ckpt")
    (alone,) = trainer().validate(module, data, verbose=False)
    assert len(data.val_dataloader()) == 3
    assert 0.5 < alone["val/mean_dice"] == pytest.approx(json.loads(done.stdout.splitlines()[-1]))
