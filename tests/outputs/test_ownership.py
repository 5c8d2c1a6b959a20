import errno
import fcntl
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from segexp.errors import UserError
from segexp.files import LockHeld, file_error, file_lock, is_locked, write_text
from segexp.records.ownership import Output

OUT = Path("out")


def publish(files, main_file="page", **options):
    with Output(OUT, main_file, **options).draft() as draft:
        for name, text in files.items():
            write_text(draft / name, text)


def contents():
    files = (path for path in OUT.rglob("*") if path.is_file() and ".segexp" not in path.parts)
    return {path.relative_to(OUT).as_posix(): path.read_text() for path in files}


@pytest.fixture
def no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("portalocker.portalocker.LOCKER", unsupported)
    monkeypatch.setattr(fcntl, "flock", unsupported)


def test_own_files_are_replaced_and_removed_and_no_others():
    publish({"page": "1", "figures/cost": "1", "tables/cardiac": "1", "gone/too": "1"})
    write_text(OUT / "tables/cardiac", "edited")
    write_text(OUT / "figures/mine", "mine")
    publish({"page": "2"})
    assert contents() == {"page": "2", "tables/cardiac": "edited", "figures/mine": "mine"}
    assert not (OUT / "gone").exists()


@pytest.mark.parametrize("written_before", [False, True])
def test_a_users_file_in_the_way_stops_everything(written_before):
    if written_before:
        publish({"page": "1", "figures/cost": "1"})
    write_text(OUT / "figures/cost", "mine")
    before = contents()
    with pytest.raises(UserError, match="figures/cost"):
        Output(OUT, "page").check(["figures/cost"])
    with pytest.raises(UserError, match=r"figures/cost.*overwrite=true"):
        publish({"page": "2", "figures/cost": "2"})
    assert contents() == before
    publish({"page": "2", "figures/cost": "2"}, overwrite=True)
    assert contents() == {"page": "2", "figures/cost": "2"}


def test_one_verb_leaves_anothers_files():
    publish({"page": "1", "confusion": "1"})
    publish({"scores": "2"}, "scores")
    with pytest.raises(UserError, match="confusion"):
        publish({"scores": "3", "confusion": "3"}, "scores")
    assert contents() == {"page": "1", "confusion": "1", "scores": "2"}


def test_a_default_folder_goes_on_around_an_edited_file():
    publish({"page": "1", "table": "1"}, is_default=True)
    write_text(OUT / "table", "edited")
    for text in "23":
        publish({"page": text, "table": text}, is_default=True)
        assert contents() == {"page": text, "table": "edited", "new/table": text}
    (OUT / "table").unlink()
    publish({"page": "4", "table": "4"}, is_default=True)
    assert contents() == {"page": "4", "table": "4"}


def test_the_path_of_a_page_that_went_beside_an_edited_one():
    publish({"page": "1"}, is_default=True)
    assert Output(OUT, "page").published() == OUT / "page"
    write_text(OUT / "page", "edited")
    publish({"page": "2"}, is_default=True)
    assert Output(OUT, "page").published().read_text() == "2"


@pytest.mark.parametrize("damaged", [False, True])
def test_a_default_folder_without_a_receipt_is_updated_and_loses_nothing(damaged):
    if damaged:
        publish({"page": "0"})
        write_text(next(OUT.glob(".segexp/*.json")), "{")
    for name in ("page", "table", "notes"):
        write_text(OUT / name, "old")
    publish({"page": "1", "table": "1"}, is_default=True)
    (aside,) = (path.name for path in OUT.glob("earlier-*"))
    old = dict.fromkeys([f"{aside}/page", f"{aside}/table", "notes"], "old")
    assert contents() == {"page": "1", "table": "1", **old}


def test_a_moved_folder_is_still_known_and_a_damaged_receipt_loses_nothing():
    publish({"page": "1"})
    shutil.copytree(OUT.rename("elsewhere"), OUT, copy_function=shutil.copyfile)
    publish({"page": "2"})
    write_text(next(OUT.glob(".segexp/*.json")), "{")
    with pytest.raises(UserError, match="page"):
        publish({"page": "3"})
    assert contents() == {"page": "2"}


@pytest.mark.parametrize("renames", range(1, 6))
def test_a_kill_at_any_rename_is_repaired_by_the_next_command(renames):
    publish({"page": "1", "a": "1", "b": "1"})
    write_text(OUT / "mine", "mine")
    if (child := os.fork()) == 0:
        left = iter(range(renames))
        with Output(OUT, "page").draft() as draft:
            for name in ("page", "a", "c"):
                (draft / name).write_text("2")
            sys.addaudithook(
                lambda event, _: event == "os.rename" and next(left) == renames - 1 and os._exit(9)
            )
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    if contents()["page"] == "2":
        assert contents()["a"] == contents()["c"] == "2"
    publish({"page": "3", "a": "3"})
    assert contents() == {"page": "3", "a": "3", "mine": "mine"}
    assert not list(OUT.glob(".segexp/draft-*"))


def test_commands_at_once_leave_one_whole_output():
    def command(text):
        publish({"page": text, "shared": text, f"only-{text}": text})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(command, "abcdefgh"))
    text = contents()["page"]
    assert contents() == {"page": text, "shared": text, f"only-{text}": text}


@pytest.mark.parametrize("seed", range(10))
def test_no_history_loses_a_users_text(seed):
    rng, names, users = random.Random(seed), ["page", "a", "b/c", "b/d", "new/a"], {}
    is_default = seed % 2 == 0
    publish({"page": "first"})
    for step in range(25):
        if rng.random() < 0.3:
            users[name := rng.choice(names)] = f"mine {step}"
            write_text(OUT / name, users[name])
        elif users and rng.random() < 0.3:
            (OUT / users.popitem()[0]).unlink()
        else:
            files = dict.fromkeys(["page", *rng.sample(names[1:4], rng.randint(0, 3))], str(step))
            before = contents()
            try:
                publish(files, is_default=is_default)
            except UserError:
                assert contents() == before
            else:
                ours = [text for name, text in contents().items() if name not in users]
                assert ours == [str(step)] * len(files)
        assert users.items() <= contents().items()


def test_a_writers_error_names_the_real_folder():
    with pytest.raises(UserError, match=r"^Cannot write out/a/b: "):
        publish({"a": "a file", "a/b": "under it"})
    assert contents() == {}


def test_an_error_without_a_number_still_has_a_cause():
    assert (
        str(file_error("read", "a.nii", OSError("short read"))) == "Cannot read a.nii: short read."
    )


def test_a_lock_ends_with_a_killed_process():
    script = (
        "from pathlib import Path; from segexp.files import file_lock\n"
        "with file_lock(Path('lock')): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        assert is_locked(Path("lock"))
        with pytest.raises(LockHeld), file_lock(Path("lock"), wait=False):
            pass
        holder.kill()
    assert not is_locked(Path("lock"))
    with file_lock(Path("lock"), shared=True), file_lock(Path("lock"), shared=True, wait=False):
        assert not is_locked(Path("lock"))


def test_without_flock_a_lock_is_refused_and_outputs_are_still_written(no_flock):
    with pytest.raises(UserError, match=r"runs cannot lock files"), file_lock(Path("runs/lock")):
        pass
    publish({"page": "1", "table": "1"})
    publish({"page": "2"})
    assert contents() == {"page": "2"}
