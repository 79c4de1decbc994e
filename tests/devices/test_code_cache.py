"""Compiled code is kept on disk, and nothing that happens to the cache fails a job or gives it the wrong code."""

import errno
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
from numba import njit
from numba.core import codegen, config
from numba.core.errors import TypingError

import dsink
from dsink.cli import main
from dsink.devices import code_cache


def doubled(number):
    return 2 * number


def width(box):
    return box.width


Wide = namedtuple("Box", "width height")
Wide.__qualname__ = "Wide"
Tall = namedtuple("Box", "height width")
Tall.__qualname__ = "Tall"


def in_a_new_process(function, argument):
    """The function's value, and whether its code came from the disk."""
    dispatcher = code_cache.cached(njit(function))
    return dispatcher(argument), bool(dispatcher.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    code_cache._announce_compilation.cache_clear()
    return tmp_path / "dsink"


def test_code_is_compiled_once_for_each_signature_and_announced_once(folder, capsys):
    assert [in_a_new_process(doubled, x) for x in (2, 1.5, 2, 1.5)] == [(4, False), (3, False), (4, True), (3, True)]
    assert len(list(folder.iterdir())) == 2
    assert capsys.readouterr().err.count("compiling a solver") == 1


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:-100], lambda code: code[:900] + bytes([code[900] ^ 1]) + code[901:]],
    ids=["empty", "cut", "flipped bit"],
)
def test_a_damaged_file_is_found_and_compiled_again(folder, damage):
    in_a_new_process(doubled, 2)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert code_cache.damaged_files() == [path]
    assert in_a_new_process(doubled, 2) == (4, False)
    assert code_cache.damaged_files() == []


def test_two_kinds_of_cpu_never_take_each_others_code(folder, monkeypatch):
    in_a_new_process(doubled, 2)
    (ours,) = folder.iterdir()
    with monkeypatch.context() as other:
        other.setattr(codegen.CPUCodegen, "magic_tuple", lambda self: ("x86_64-unknown-linux-gnu", "haswell", "+avx2"))
        assert in_a_new_process(doubled, 2) == (4, False)
        assert in_a_new_process(doubled, 2) == (4, True)
    assert in_a_new_process(doubled, 2) == (4, True)
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    assert in_a_new_process(doubled, 2) == (4, False)


def test_two_classes_with_one_name_never_take_each_others_code(folder):
    assert in_a_new_process(width, Wide(width=3, height=4))[0] == 3
    assert in_a_new_process(width, Tall(width=3, height=4))[0] == 3


def test_a_read_only_install_uses_the_home_and_with_no_home_still_compiles(tmp_path, monkeypatch, capsys):
    (tmp_path / "__pycache__").touch()  # Permissions would not stop root, and a file in the folder's place does.
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "devices" / "code_cache.py"))
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert [in_a_new_process(doubled, 2) for _ in range(2)] == [(4, False), (4, True)]
    assert code_cache.writable_folder() == tmp_path / "home" / "numba" / "dsink"

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    code_cache._announce_compilation.cache_clear()
    assert in_a_new_process(doubled, 2) == (4, False)
    assert "only if you set NUMBA_CACHE_DIR" in capsys.readouterr().err
    assert not (tmp_path / "~").exists()


def test_a_cache_that_cannot_be_written_is_still_read(folder, monkeypatch):
    in_a_new_process(doubled, 2)
    monkeypatch.setattr(code_cache, "writable_folder", lambda: None)
    assert in_a_new_process(doubled, 2) == (4, True)


def test_a_full_disk_fails_nothing_and_leaves_nothing(folder, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert in_a_new_process(doubled, 2) == (4, False)
    assert list(folder.iterdir()) == []


def test_doctor_names_the_folder_a_damaged_file_and_the_lack_of_a_folder(folder, monkeypatch, capsys):
    folder.mkdir()
    (folder / "solve.nbc").touch()
    assert main(["doctor"]) == 0
    assert f'kept in {folder}. Damaged, and compiled again when needed: "solve.nbc"' in capsys.readouterr().out
    monkeypatch.setattr(config, "CACHE_DIR", str(folder / "solve.nbc"))
    assert main(["doctor"]) == 0
    assert "cannot be written; set NUMBA_CACHE_DIR" in capsys.readouterr().out


def test_a_process_waits_for_another_that_is_compiling_and_takes_its_code(folder, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    in_a_new_process(doubled, 2)
    (path,) = folder.iterdir()
    code = path.read_bytes()
    path.unlink()
    with path.with_suffix(".lock").open("ab") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)

        def the_other_finishes(_):
            assert code_cache.is_compiling()
            path.write_bytes(code)
            fcntl.flock(theirs, fcntl.LOCK_UN)

        monkeypatch.setattr(code_cache, "time", SimpleNamespace(monotonic=lambda: 0.0, sleep=the_other_finishes))
        assert in_a_new_process(doubled, 2) == (4, True)
    assert list(folder.iterdir()) == [path]
    assert not code_cache.is_compiling()


def test_a_process_that_keeps_its_lock_is_not_waited_for_without_end(folder, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    in_a_new_process(doubled, 2)
    (path,) = folder.iterdir()
    path.unlink()
    monkeypatch.setattr(code_cache, "MAX_WAIT_SECONDS", 0.05)
    with path.with_suffix(".lock").open("ab") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        assert in_a_new_process(doubled, 2) == (4, False)


def test_a_compilation_that_fails_leaves_no_lock(folder):
    with pytest.raises(TypingError):
        in_a_new_process(width, 2)
    assert list(folder.iterdir()) == []
    assert not code_cache.is_compiling()


def test_the_progress_says_when_a_job_waits_for_the_compiler(folder, capsys):
    rows = [[1, 2, 0], [1, 0, 1]]
    with code_cache._turn_to_compile("solver.nbc"):
        dsink.pairwise(rows, cost=dsink.Grid(3), value="independence", progress=True)
    assert "waiting for the compiler" in capsys.readouterr().err
    dsink.pairwise(rows, cost=dsink.Grid(3), value="independence", progress=True)
    assert "compiler" not in capsys.readouterr().err


JOBS = """
import dsink, numpy as np
rng = np.random.default_rng(0)
images = rng.random((60, 12, 12)) ** 4
clusters = dsink.Points(rng.normal(size=(144, 3)) + 60 * (np.arange(144) % 5 == 0)[:, None])
for settings in {}, {"value": "divergence", "unbalanced": 3}, {"alpha": 1}, {"iterations": 3}, {"tol": 1e-9}:
    dsink.pairwise(images, **settings)
dsink.pairwise(images[:5], value="emd")
dsink.pairwise(images[:9].reshape(9, -1), cost=clusters)
dsink.pairwise(rng.random((6, 40, 40)), cost=dsink.Grid((40, 40), "sqeuclidean"), lam=300)
dsink.pairwise(dsink.Clouds(list(rng.standard_t(1.5, (3, 600, 2)))), value="divergence")
dsink.neighbors(rng.random((300, 12, 12)) ** 4, k=3)
"""


def test_after_doctor_has_compiled_no_job_does(tmp_path, monkeypatch):
    def errors_of(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stderr

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert "compiling" in errors_of("-m", "dsink", "doctor", "--compile")
    assert "compil" not in errors_of("-c", JOBS)
