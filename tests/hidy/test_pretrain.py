import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import segexp.cli.pretraining  # noqa: F401  (registers the config's defaults)
from segexp import pretrain
from segexp.cli.compose import compose_values, configure
from segexp.data.modules.photos import training_batch, validation_batch
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.records.folders import RunFolder
from segexp.records.tables import read_table
from segexp.runs.run import run
from segexp.runs.transfer.pretraining import prepare
from segexp.runs.transfer.weights import read_kept
from segexp.specs.pretrain import PretrainSpec

pytestmark = pytest.mark.usefixtures("no_figures")


def spec_of(*overrides):
    return PretrainSpec.parse(compose_values("pretrain", overrides))


def only_run():
    (folder,) = Path("outputs").glob("pretrain/*/seed*")
    return RunFolder(folder)


def test_it_learns_and_keeps_the_chosen_epochs_and_the_last(pretraining):
    kept = [read_kept(file) for file in pretraining.kept_encoders()]
    assert [(one.epoch, one.images_seen) for one in kept] == [(e, 128 * e) for e in (0, 1, 2, 5, 6)]
    history = read_table(pretraining.history).dropna().set_index("epoch")
    assert list(history.index) == [1, 2, 3, 4, 5, 6]
    assert [one.top5 for one in kept[1:]] == list(history.val_top5[[1, 2, 5, 6]])
    assert history.loss[6] < history.loss[1] - 0.1 and kept[-1].top5 > kept[0].top5
    assert 0 < json.loads(pretraining.summary.read_text())["loading_share"] < 1
    assert (pretraining.figures / "accuracy.png").stat().st_size > 10_000


@torch.no_grad()
def test_recorded_accuracy_is_that_of_the_kept_weights(pretraining, quick_pretraining):
    job, file = prepare(spec_of(*quick_pretraining)), pretraining.kept_encoders()[-1]
    network = job.build_network().eval()
    network.load_state_dict(network_weights(read_checkpoint(pretraining.checkpoint)))
    network.encoder.load_state_dict(load_file(file))
    kept, (images, labels) = read_kept(file), validation_batch(job.photos.val, job.size, range(40))
    inputs = (images / 255 - torch.tensor(kept.input_mean)) / torch.tensor(kept.input_std)
    hits = (network(inputs.permute(0, 3, 1, 2)).topk(5).indices == labels[:, None]).numpy()
    assert (kept.top1, kept.top5) == pytest.approx((hits[:, 0].sum() / 40, hits.sum() / 40))


def test_ranks_share_out_the_same_batches(quick_pretraining):
    job = prepare(spec_of(*quick_pretraining))

    def batch(step, share=slice(None)):
        return training_batch(job.photos.train, job.spec.data, job.size, 0, share, step)

    assert all(torch.equal(batch(9, slice(r, None, 4))[0], batch(9)[0][r::4]) for r in range(4))
    second_epoch = torch.cat([batch(step)[1] for step in range(8, 16)])
    assert second_epoch.bincount().tolist() == [16] * 8


def test_a_resumed_run_with_workers_ends_bit_identical(quick_pretraining):
    choices = (*quick_pretraining, "trainer.max_steps=20", "model.dropout=0.1")
    whole = prepare(spec_of(*choices, "output_dir=whole"))
    broken = prepare(spec_of(*choices, "trainer.checkpoint_seconds=0", "data.workers=1"))

    def fail_midway(step, *_):
        if step == 10:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        run(broken, fail_midway)
    assert read_checkpoint(broken.folder.checkpoint)["segexp"]["steps_done"] == 9
    assert run(broken).encoders == run(whole).encoders
    last = [job.folder.kept_encoders()[-1] for job in (whole, broken)]
    assert last[0].name == "epoch002_step20.safetensors" and read_kept(last[0]).epoch == 2.5
    torch.testing.assert_close(*map(load_file, last), rtol=0, atol=0)


def test_two_ranks_end_with_the_encoder_and_accuracy_of_one(quick_pretraining):
    choices = (*quick_pretraining, "trainer.max_epochs=1", "model.norm=group", "optim=sgd")
    one = prepare(spec_of(*choices, "output_dir=one"))
    two = prepare(spec_of(*choices, "output_dir=two", "trainer=ddp", "trainer.devices=2"))
    assert run(two).encoders == run(one).encoders
    last = [load_file(job.folder.kept_encoders()[-1]) for job in (one, two)]
    torch.testing.assert_close(*last, rtol=0, atol=1e-4)


def test_it_builds_the_encoder_that_train_does():
    assert spec_of().encoder_choices() == configure().encoder_choices()


def test_the_papers_pretraining_goes_by_its_name(capsys):
    assert pretrain.main(["experiment=hidy2023", "--cfg", "job"]) == 0
    assert "max_epochs: 300" in capsys.readouterr().out
    encoder = spec_of("experiment/pretrain=hidy2023").encoder_choices()
    assert encoder == configure("experiment=hidy2023").encoder_choices()


def test_without_data_it_says_synthetic_and_a_repeat_trains_nothing(narrow, capsys):
    for _ in range(2):
        pretrain.main([*narrow, "trainer.max_steps=2", "keep_epochs=[]"])
    shown = capsys.readouterr().out
    assert "synthetic" in shown and shown.count("already done") == 1
    assert [read_kept(file).synthetic for file in only_run().kept_encoders()] == [True]


def test_a_rate_that_is_far_too_high_fails_the_run(quick_pretraining):
    assert pretrain.main([*quick_pretraining, "optim.lr=10", "trainer.max_epochs=2"]) == 3
    assert json.loads(only_run().summary.read_text())["status"] in ("diverged", "collapsed")


def test_a_worker_names_a_damaged_image_without_a_traceback(
    quick_pretraining, shapes, tmp_path, capsys
):
    file = shutil.copytree(shapes, tmp_path / "photos") / "train/ring/003.png"
    file.write_bytes(file.read_bytes()[:200])
    assert (
        pretrain.main([*quick_pretraining, f"data.root={tmp_path}/photos", "data.workers=1"]) == 2
    )
    shown = capsys.readouterr().err
    assert str(file) in shown and "Traceback" not in shown


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("lateral=attention", "no effect on pretraining"),
        ("model=dynunet", "U-Net encoders"),
        ("data.root=nowhere", "not a folder"),
        ("data.sise=32", "Did you mean 'data.size'"),
        ("model=hidy_unet model.channels=2 data.size=16", "leaves nothing"),
    ],
)
def test_mistakes_get_one_message(choice, message, capsys):
    assert pretrain.main(choice.split()) == 2
    assert message in capsys.readouterr().err
