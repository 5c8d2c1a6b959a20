import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.generated_scans import describe, opened, save, scan, write_plain
from PIL import Image

from segexp import check, train
from segexp.records.folders import folder_name
from segexp.records.tables import read_table


@pytest.fixture
def plain(tmp_path):
    root = write_plain(tmp_path / "données, [1]", names=[*"abcde", "=f"])
    describe(root, labels={"background": 0, "[red]one": 1, "two": 2, "never": 3})
    return root


def test_a_sound_dataset_is_described(plain, capsys):
    assert check.main(["data=folder", f"data.root={plain}", "data.folds=3"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for text in (
        "Cases: 6. Patients: 6.",
        "Shape: 4 x 24 x 20",
        "Spacing, mm: 6 x 1.5 x 1.5",
        "1 [red]one 6 1.62",  # 5 x 8 x 3 voxels of 13.5 cubic mm
        "3 never 0 absent",
        "train 4 (4), val 2 (2), test 0 (0)",
        "Slices: axial, at 1.5 mm",
        "No training case has never",
        "No problems found.",
    ):
        assert text in printed
    folder = Path("outputs") / folder_name(f"check-{opened(plain).name}")
    assert "\n'=f," in (folder / "scans.csv").read_text()
    table = read_table(folder / "scans.csv")
    assert table["ml_of_two"].tolist() == pytest.approx([5 * 9 * 3 * 0.0135] * 6)
    assert table["split"].value_counts().to_dict() == {"train": 4, "val": 2}
    colours = {colour for _, colour in Image.open(folder / "contact_sheet.png").getcolors(2**16)}
    assert {(0x56, 0xB4, 0xE9), (0xE6, 0x9F, 0x00)} <= colours


def test_a_patient_pattern_arrives_as_typed(tmp_path, capsys):
    root = write_plain(tmp_path, names=[f"sub{n}_visit{v}" for n in range(5) for v in (1, 2)])
    pattern = r"data.patient_pattern=(sub\d{1,2})_visit"
    assert check.main(["data=folder", f"data.root={root}", pattern, "tiles=0"]) == 0
    printed = capsys.readouterr().out
    assert "Cases: 10. Patients: 5." in printed
    assert "on one side: sub0 (sub0_visit1, sub0_visit2), sub1" in printed


def test_two_folder_datasets_have_two_names(tmp_path):
    describe(write_plain(tmp_path / "a"), name="Livers", labels={"one": 1, "two": 2})
    for root in (tmp_path / "a", write_plain(tmp_path / "kidneys")):
        assert check.main(["data=folder", f"data.root={root}", "tiles=0"]) == 0
    assert {path.name for path in Path("outputs").iterdir()} == {"check-Livers", "check-kidneys"}
    assert opened(tmp_path / "a").plan.dataset == "Livers"


def test_a_users_file_in_the_output_folder_stays(plain, capsys):
    Path("mine").mkdir()
    Path("mine/scans.csv").write_text("my own")
    arguments = ["data=folder", f"data.root={plain}", "output=mine", "tiles=0"]
    assert check.main(arguments) == 2
    assert "scans.csv" in capsys.readouterr().err
    assert Path("mine/scans.csv").read_text() == "my own"
    assert check.main([*arguments, "overwrite=true"]) == 0


def test_problems_follow_the_description_and_training_refuses_the_same_ones(plain, capsys):
    (plain / "images" / "a.nii.gz").write_bytes(b"")
    save(plain / "labels" / "b.nii.gz", scan()[1] * np.float32(0.5))
    save(plain / "images" / "c.nii.gz", np.stack([scan(2)[0]] * 2, axis=-1))
    arguments = ["data=folder", f"data.root={plain}", "data.fold=9"]
    assert check.main([*arguments, "output=here"]) == 2
    printed, errors = capsys.readouterr()
    assert "Cases: 4, and 2 unreadable" in printed
    assert errors.startswith("Error: 4 problems:")
    assert Path("here/contact_sheet.png").exists()
    assert train.main(arguments) == 2
    assert capsys.readouterr().err.endswith(errors)


def test_a_training_command_is_checked_as_it_stands(small_acdc, tmp_path, capsys):
    (tmp_path / "mine" / "data").mkdir(parents=True)
    (tmp_path / "mine" / "data" / "hearts.yaml").write_text(f"{{name: acdc, root: {small_acdc}}}")
    arguments = ["data=hearts", "--config-dir", "mine", "skip=repeat", "data.resize=64", "tiles=0"]
    assert check.main([*arguments, "test=true"]) == 0
    assert "resized to 64 x 64" in capsys.readouterr().out
    assert [path.name for path in Path("outputs/check-acdc").glob("[!.]*")] == ["scans.csv"]
    assert (
        check.main([*arguments, "test=true", f"data.root={small_acdc / 'testing'}", "data.folds=2"])
        == 2
    )
    assert "no test patients" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data=acdcc", "Did you mean 'acdc'"),
        ("data.rot=x", "Did you mean 'data.root'"),
        ("tiles=many", "tiles='many'"),
        ("somewhere", "key=value"),
        ("--config-dir", "expected one argument"),
    ],
)
def test_mistakes_get_one_line(argument, message, capsys):
    assert check.main([argument]) == 2
    errors = capsys.readouterr().err
    assert message in errors
    assert errors.count("\n") == 1


def test_files_without_spacing_say_why_there_are_no_millilitres(real_data, capsys):
    assert check.main(["data=acdc", f"data.root={real_data / 'acdc-h5'}", "data.folds=3"]) == 0
    assert "hold no voxel spacing" in capsys.readouterr().out
    assert read_table(Path("outputs/check-acdc/scans.csv"))["ml_of_lv"].isna().all()


def test_check_imports_no_torch(plain):
    script = "import sys; from segexp.check import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "data=folder", f"data.root={plain}"]
    assert subprocess.run(command, capture_output=True).returncode == 0
