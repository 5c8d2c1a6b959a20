import os
import subprocess
import sys
import zipfile
from pathlib import Path

TOP = Path(__file__).parents[2]


def test_the_wheel_works_from_any_folder_and_writes_nothing_into_itself(tiny, small_acdc, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=TOP, check=True, capture_output=True)
    site, work = tmp_path / "site", tmp_path / "work"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    work.mkdir()

    def installed():
        return {path for path in site.rglob("*") if "__pycache__" not in path.parts}

    def python(*arguments):
        options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        assert done.stderr == ""
        return done.stdout

    before = installed()
    assert python("-c", "from segexp.cli.compose import CONF; print(CONF)").startswith(str(site))
    sweep = ("sweeps=skip", "skip=none,repeat", "seed=0", "data.fold=0", "study=trial")
    assert "Against skip=none" in python(
        "-m", "segexp.train", "-m", *sweep, *tiny, "trainer.max_steps=3"
    )
    assert (work / "outputs/trial/report/report.html").stat().st_size > 10_000
    run = next(work.glob("outputs/trial/skip=repeat/*"))
    scans = small_acdc / "testing/patient006"
    python("-m", "segexp.predict", f"run={run}", f"input={scans}", "output=labels")
    assert len(list(work.glob("labels/*.nii.gz"))) == 2
    assert installed() == before
