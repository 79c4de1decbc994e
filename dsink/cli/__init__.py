"""The `dsink` command. Commands import what they need when they run, so that help is quick."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from dsink.cli import demo, doctor, estimate, growth, jobs, outputs, stores
from dsink.cli.exits import BAD_INPUT, FAILED, INTERRUPTED
from dsink.cli.jobfile_flags import apply_job_file
from dsink.errors import DsinkError, DsinkWarning, InputError
from dsink.version import __version__

COMMANDS: tuple[Callable[..., int], ...] = (
    jobs.run,
    jobs.submit,
    growth.neighbors,
    growth.extend,
    estimate.estimate,
    jobs.resume,
    stores.status,
    stores.cancel,
    stores.verify,
    outputs.export,
    outputs.plot,
    doctor.doctor,
    demo.demo,
)

app = App(
    name="dsink",
    help="Sinkhorn distances between every pair in a large collection of histograms.",
    help_format="plaintext",  # for the list of commands, which then needs no Markdown parser loaded
    version=__version__,
    config=apply_job_file,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for place, command in enumerate(COMMANDS):
    app.command(command, sort_key=place, help_format="markdown")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", DsinkWarning)
        warnings.showwarning = _show_warning
        try:
            return int(app(arguments, exit_on_error=False, print_error=False) or 0)
        except (CycloptsError, DsinkError) as error:
            print(f"dsink: error: {error}", file=sys.stderr)
            return BAD_INPUT if isinstance(error, CycloptsError | InputError) else FAILED
        except KeyboardInterrupt:
            print(
                "dsink: interrupted. Finished tiles are kept, and the same command continues.",
                file=sys.stderr,
            )
            return INTERRUPTED


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"dsink: warning: {message}", file=sys.stderr)
