"""A short path through each required library. `make lowest` runs it at their lowest versions."""

from pathlib import Path

from generated_synapse import write_preprocessed

from segexp.__main__ import main
from segexp.data.photos.shapes import write_shapes
from segexp.records.folders import run_folders
from segexp.records.tables import read_table


def test_a_study_reports_and_its_run_predicts_what_it_scored(tiny, small_acdc):
    study = ("-m", *tiny, "loss=dice_ce,focal", "trainer.max_steps=60", "study=s", "test=true")
    assert main(["train", *study, "logger=wandb"]) == 0
    assert Path("outputs/s/report/report.html").exists()
    assert len([*Path("outputs/s").rglob("*.wandb")]) == 3

    run, scans = run_folders(Path("outputs/s"))[0], small_acdc / "testing"
    assert main(["predict", f"run={run.path}", f"input={scans}", "output=predicted"]) == 0
    assert main(["evaluate", "pred=predicted", f"truth={scans}", "output=scores"]) == 0
    scored = run.read_summary().scores["test"].mean_dice
    assert scored > 0.1
    assert abs(read_table(Path("scores/cases.csv"))["dice"].mean() - scored) < 0.01


def test_a_pretrained_encoder_starts_a_run_on_hdf5_files(tmp_path):
    write_shapes(tmp_path / "photos", train_per_class=2, val_per_class=1)
    network = ("model.channels=4", "model.depth=3", "logger=none", "trainer.max_steps=2")
    photos = ("data.root=photos", "data.size=24", "data.batch_size=8", "data.workers=0")
    assert main(["pretrain", *network, *photos]) in (0, 3)
    encoder = sorted(Path("outputs").rglob("*.safetensors"))[-1]
    data = ("data=synapse", f"data.root={write_preprocessed(tmp_path / 'synapse')}")
    assert main(["train", *network, *data, "init=pretrained", f"init.weights={encoder}"]) == 0
