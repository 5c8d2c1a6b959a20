"""The docs' commands and links, and the page on extending, followed to the letter."""

import importlib
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from data.awkward_scans import body, write_cases

from segexp.__main__ import VERBS, main
from segexp.cli.verb import parse_options
from segexp.records.folders import RunFolder, run_folders

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]
EXTENDING, TUTORIAL = TOP / "docs/extending.md", TOP / "docs/tutorial.md"
# Each verb's first step after its arguments have been validated.
FIRST_STEPS = (
    "segexp.cli.training.train_one",
    "segexp.runs.transfer.finetuning.refuse_overruled",
    "segexp.studies.planning.Planner",
    "segexp.runs.transfer.pretraining.prepare",
    "segexp.cli.checking.inspect_dataset",
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    lines = (line.strip() for line in text.replace("\\\n", " ").splitlines())
    found = (re.fullmatch(r"(?:python -m )?segexp[ .](\w+( .*)?)", line) for line in lines)
    return [match[1] for match in found if match]


TEXTS = [block for page in PAGES if page != EXTENDING for block in blocks(page, "sh")]
TEXTS += [importlib.import_module(f"segexp.{verb}").__doc__ for verb in VERBS]
COMMANDS = sorted({command for text in TEXTS for command in commands(text)})


class Validated(BaseException):
    pass


def stop(*_):
    raise Validated


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shown_is_valid(command, monkeypatch, tmp_path):
    (tmp_path / "RUN/encoders").mkdir(parents=True)
    (tmp_path / "RUN/encoders/epoch001.safetensors").touch()
    arguments = shlex.split(command, comments=True)
    for step in FIRST_STEPS:
        monkeypatch.setattr(step, stop)
    monkeypatch.setattr("segexp.studies.launch.launchers.start_server", lambda specs: None)
    verb = importlib.import_module(f"segexp.{arguments[0]}")
    monkeypatch.setattr(verb, "parse_options", lambda *a: stop(parse_options(*a)), raising=False)
    if {"--help", "--cfg"} & set(arguments):
        assert main(arguments) == 0
    else:
        with pytest.raises(Validated):
            main(arguments)


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"segexp {project['version']}\n"


def test_every_verb_is_shown():
    shown = {c.split()[0] for page in PAGES for b in blocks(page, "sh") for c in commands(b)}
    assert shown == set(VERBS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    for script in re.findall(r"benchmarks/\w+\.\w+", text):
        assert (TOP / script).is_file()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def write_files_of(page):
    for block in blocks(page, "(?:python|yaml)"):
        if block.startswith("# "):
            path = Path(block.splitlines()[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout


def test_the_readmes_first_example_gives_a_verdict(tiny):
    readme = TOP / "README.md"
    write_files_of(readme)
    first = shlex.split(commands(blocks(readme, "sh")[0])[0], comments=True)
    assert "Against block=plain" in python("-m", "segexp", *first, *tiny, "trainer.max_steps=2")


def test_the_tutorial_leads_from_a_folder_to_a_paper():
    write_files_of(TUTORIAL)
    write_cases(Path("DATA"), (body(seed, shape=(32, 32, 2)) for seed in range(10)))
    small = ("trainer.max_steps=2", "model.channels=4", "model.depth=2", "logger=none")
    for command in (one for block in blocks(TUTORIAL, "sh") for one in commands(block)):
        arguments = shlex.split(re.sub(r"trainer.max_steps=\d+|(?<=seed=0,1),2", "", command))
        if arguments[0] in ("check", "report"):
            assert main(arguments) == 0
        elif "--dry-run" not in arguments:  # these import the tutorial's module
            python("-P", "-m", "segexp", *arguments, *small * (arguments[0] == "train"))
    assert "Ours" in Path("results/paper/table.tex").read_text()
    for name in re.findall(r"\\input{(.*)}", blocks(TUTORIAL, "latex")[0]):
        assert Path("results", f"{name}.tex").is_file()
    assert len(list(Path("predictions").glob("*.nii.gz"))) == 10


def test_a_stranger_can_compare_four_ideas_with_the_baseline(small_acdc):
    write_files_of(EXTENDING)
    shown = [shlex.split(one) for block in blocks(EXTENDING, "sh") for one in commands(block)]
    (study,) = (command for command in shown if "sweeps=ideas" in command)
    small = ("trainer.max_steps=2", "data.patch_size=64", "data.spacing_mm=4", "logger=none")
    few = (f"data.root={small_acdc}", "seed=0", "tune=none", "budgets=1", "study=ideas")
    # As the installed command does, this leaves the working folder off Python's path.
    assert "Against idea=baseline" in python("-P", "-m", "segexp", *study, *small, *few)
    summaries = {
        s.variant: s for s in map(RunFolder.read_summary, run_folders(Path("outputs/ideas")))
    }
    assert len(summaries) == 5
    assert len({summary.parameters.trainable for summary in summaries.values()}) == 4
    assert "stem" in summaries["idea=attention_unet"].unused_options
    assert "deep_supervision" in Path("outputs/ideas/report/report.html").read_text()


@pytest.mark.parametrize(
    "command", commands(next(block for block in blocks(EXTENDING, "sh") if "RMSprop" in block))
)
def test_libraries_parts_work_as_shown(command, tiny):
    assert main([*shlex.split(command), *tiny, "trainer.max_steps=2"]) == 0


def test_ten_lines_train_monais_network_in_a_stock_trainer(small_acdc, capsys):
    (script, _) = blocks(TOP / "docs/lightning.md", "python")
    assert len([line for line in script.splitlines() if line and line[0] != "#"]) <= 10
    Path("ACDC").symlink_to(small_acdc)
    exec(script.replace("600", "8"), {})
    assert "val/mean_dice" in capsys.readouterr().out


def test_a_stranger_can_add_a_skip_and_a_dataset(small_acdc, tmp_path):
    write_files_of(EXTENDING)
    for name, patient in zip("abcde", sorted(small_acdc.glob("training/*")), strict=True):
        (tmp_path / "scans" / name).mkdir(parents=True)
        for file, suffix in (("scan", ""), ("mask", "_gt")):
            source = patient / f"{patient.name}_frame01{suffix}.nii.gz"
            (tmp_path / "scans" / name / f"{file}.nii.gz").symlink_to(source)

    small = ("trainer.max_steps=3", "model.channels=4", "logger=none")
    check, sweep = map(shlex.split, commands(blocks(EXTENDING, "sh")[-1]))
    assert "No problems found" in python("-m", "segexp", *check)
    assert "Against skip=none" in python("-m", "segexp", *sweep, *small)
    (study,) = (path.parent for path in tmp_path.glob("outputs/*/study.json"))
    summaries = [run.read_summary() for run in run_folders(study)]
    assert len(summaries) == 4
    assert len({summary.parameters.trainable for summary in summaries}) == 2
    assert summaries[0].data.classes == ["right", "wall", "left"]

    assert "[3 rows x" in python("my_script.py")
