"""What a run is: each setting and each piece of code is in its key, or is known to be idle."""

import importlib
import logging
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import segexp
from segexp.cli.compose import configure
from segexp.errors import UserError
from segexp.files import PACKAGE, digest
from segexp.runs import fingerprint
from segexp.runs.job import prepare
from segexp.runs.run import run
from segexp.specs.base import Spec
from segexp.specs.pretrain import MaskedSpec, PretrainSpec
from segexp.specs.train import TrainSpec
from segexp.user_code import code_digest, user_code

KINDS = (TrainSpec, PretrainSpec, MaskedSpec)
OWN_POOL = "downsampling=own_pool:Pool"


def fields(spec, prefix=""):
    for name, value in spec:
        yield from fields(value, f"{prefix}{name}.") if isinstance(value, Spec) else [prefix + name]


def altered(spec, key):
    """Without validation, so that any field can differ by itself."""
    name, _, rest = key.partition(".")
    return spec.model_copy(update={name: altered(getattr(spec, name), rest) if rest else "other"})


def reason_for_leaving_out(key):
    return fingerprint.SETTINGS_LEFT_OUT.get(key) or fingerprint.SETTINGS_LEFT_OUT.get(
        key.partition(".")[0]
    )


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("kind", KINDS)
def test_every_field_changes_the_key_or_is_listed_with_a_reason(kind):
    def folder(spec):
        found = fingerprint._fingerprint(spec)
        return fingerprint.keyed_folder(kind(), "study", "variant", "seed0", found)

    usual = folder(kind())
    for key in fields(kind()):
        assert (folder(altered(kind(), key)) == usual) == bool(reason_for_leaving_out(key)), key


def test_the_list_of_idle_settings_is_current_and_spares_the_collapse_stop():
    known = {key for kind in KINDS for key in (*fields(kind()), *kind.model_fields)}
    assert fingerprint.SETTINGS_LEFT_OUT.keys() <= known
    for key in ("trainer.validations", "trainer.validation_cases", "trainer.stop_collapsed"):
        assert not reason_for_leaving_out(key)


def test_only_code_that_can_touch_weights_or_scores_counts():
    weights, scores = (
        {file.relative_to(PACKAGE).as_posix() for file in files}
        for files in fingerprint.deciding_code()
    )
    assert weights >= {"specs/network.py", "models/unet.py", "runs/job.py", "data/augment.py"}
    assert scores >= {"metrics/cases.py", "inference/segmenter.py", "runs/results.py"}
    idle = {"train.py", "specs/report.py", "cli/study.py", "reporting/study.py"}
    assert not idle & (weights | scores)
    assert not any(name.startswith("tracking/") for name in weights | scores)
    assert [name for name in fingerprint._IDLE_CODE if not (PACKAGE / name).exists()] == []


def test_comments_docstrings_and_layout_are_no_part_of_the_code():
    def hashed(text):
        Path("module.py").write_text(text)
        return code_digest(Path("module.py"))

    plain = hashed("class A:\n    size = 2\n    def f(self): return '#'\n")
    assert plain == hashed(
        '"""New."""\nclass A:\n    size = 2  # why\n    """Help."""\n\n'
        '    def f(self):\n        """Doc."""\n        return "#"\n'
    )
    assert plain != hashed("class A:\n    size = 3\n    def f(self): return '#'\n")
    assert plain != hashed("class A:\n    size = 2\n    def f(self): return '#!'\n")


def test_the_hash_is_of_source_text_because_each_python_adds_fields_to_its_trees():
    Path("module.py").write_text("import  math\nsize = (2)  # why\n")
    assert code_digest(Path("module.py")) == digest([digest("import math\nsize = 2")])


def test_a_users_code_is_all_that_its_module_imports_in_any_process(write_module, tmp_path):
    write_module("lab/__init__.py", "")
    write_module("lab/nets/net.py", "import json, torch, yaml\nfrom ..parts import SIZE, deep\n")
    write_module("lab/parts/__init__.py", "SIZE = 1\ndef later():\n    import beside\n")
    write_module("lab/parts/deep.py", "import importlib\nimportlib.import_module('by_name')\n")
    for name in ("beside.py", "by_name.py", "lab/unused.py"):
        write_module(name, "")
    values = {"loss": {"options": {"inner": ["lab.nets.net:Net"]}}, "time": "12:30", "no": "a:b"}
    before_import = user_code(values)
    modules = {"lab", "lab.nets.net", "lab.parts", "lab.parts.deep", "beside", "by_name", "yaml"}
    assert before_import.keys() == modules
    assert before_import["yaml"] == f"version {version('PyYAML')}"

    importlib.import_module("lab.nets.net")
    importlib.import_module("lab.unused")
    assert user_code(values) == before_import
    program = f"from segexp.user_code import user_code; print(user_code({values}))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == str(before_import)


def test_a_class_typed_into_a_notebook_gives_its_bytecode(monkeypatch):
    def hashed(factor):
        monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
        exec(f"class Net:\n    def forward(self, x): return {factor} * x", vars(notebook))
        return user_code("__main__:Net")["__main__"]

    assert hashed(2) == hashed(2) != hashed(3)


def test_editing_a_plug_ins_helper_trains_anew_and_loading_says_so(blobs, gain, caplog):
    first = segexp.fit(*blobs, OWN_POOL)
    segexp.load_run(first.path)
    assert "own_helper" not in caplog.text
    gain(2)
    with caplog.at_level(logging.WARNING):
        segexp.load_run(first.path)
    assert "own_helper has changed" in caplog.text
    assert segexp.fit(*blobs, OWN_POOL) != first
    gain("1  # as it was")
    assert prepare(configure(*blobs, OWN_POOL)).folder == first


def test_no_run_trains_with_other_code_than_its_key_says(blobs, gain):
    waiting = prepare(configure(*blobs, OWN_POOL))
    assert waiting.folder
    gain(2)
    with pytest.raises(UserError, match="edited while it waited"):
        run(waiting)

    segexp.fit(*blobs, OWN_POOL)
    Path("own_helper.py").write_text("GAIN = 3\n")  # this process goes on with 2
    with pytest.raises(UserError, match=r"own_helper\.py was edited after this process imported"):
        segexp.fit(*blobs, OWN_POOL)
    importlib.reload(sys.modules["own_helper"])
    assert segexp.fit(*blobs, OWN_POOL).summary.exists()


def test_an_edit_during_training_is_not_recorded_as_the_runs_code(blobs, gain):
    job = prepare(configure(*blobs, OWN_POOL))
    before = user_code("own_helper:GAIN")
    summary = run(job, lambda step, *_: step and Path("own_helper.py").write_text("GAIN = 2\n"))
    assert before.items() <= summary.fingerprint.user_code.items()
    assert user_code("own_helper:GAIN") != before
