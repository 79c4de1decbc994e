"""The `dsink` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from dsink.cli.main import app, main

__all__ = ["app", "main"]
