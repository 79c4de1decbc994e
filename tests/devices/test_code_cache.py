"""Compiled code is kept on disk, and nothing that happens to the cache fails a job or gives it the wrong code."""

import errno
from collections import namedtuple
from pathlib import Path

import pytest
from numba import njit
from numba.core import codegen, config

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
