import logging
import re
import subprocess
import sys

import pytest

import dsink
from dsink.api.progress import showing_progress
from dsink.cli import app, main
from dsink.cli.verbose import logging_to_stderr

LOGGER = logging.getLogger("dsink.anywhere")


@pytest.fixture
def logging_command(monkeypatch):
    """`dsink cancel`, made to log one record."""

    def cancel(store):
        LOGGER.debug("looking at %s", store)
        raise dsink.InputError("nothing there")

    monkeypatch.setattr(dsink, "cancel", cancel)


@pytest.mark.parametrize("line", ["cancel x --verbose", "--verbose cancel x"])
def test_it_shows_timed_records_for_that_command_only(line, logging_command, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert not out and re.match(r"\d\d:\d\d:\d\d\.\d{3} DEBUG dsink.anywhere: looking at x\n", err)
    assert main(["cancel", "x"]) == 2
    assert capsys.readouterr().err == "dsink: error: nothing there\n"


def test_every_command_lists_it(capsys):
    for command in (name for name in app if not name.startswith("-")):
        assert main([command, "--help"]) == 0
        assert "--verbose" in capsys.readouterr().out


def test_a_record_is_printed_above_the_progress_bar(monkeypatch, capsys):
    for name, value in {"TERM": "xterm", "FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    with logging_to_stderr(), showing_progress(True) as show:
        show(dsink.Status("running", 1, 2, 5, 10, 0))
        LOGGER.debug("a record")
    before, _, after = capsys.readouterr().err.partition("a record")
    erase_line = "\x1b[2K"
    assert "5 of 10 pairs" not in before.rpartition(erase_line)[2] and "5 of 10 pairs" in before
    assert "5 of 10 pairs" in after


def test_the_library_is_silent_by_default():
    code = "import dsink, logging; logging.getLogger('dsink.anywhere').warning('heard')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
