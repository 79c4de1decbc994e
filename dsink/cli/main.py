"""The list of commands, and what all of them share: `--verbose`, warnings, error messages and exit codes."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from dsink.cli import demo, doctor, estimate, index, jobs, outputs, stores
from dsink.cli.exits import BAD_INPUT, DONE, FAILED, INTERRUPTED
from dsink.cli.jobfile import apply_job_file
from dsink.cli.streams import guarded_streams
from dsink.cli.verbose import logging_to_stderr
from dsink.errors import DsinkError, DsinkWarning, InputError, printable
from dsink.version import __version__

COMMANDS: tuple[Callable[..., int], ...] = (
    jobs.run,
    jobs.submit,
    jobs.neighbors,
    jobs.paired,
    jobs.permutation_test,
    jobs.extend,
    index.index,
    index.query,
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
    help_format="plaintext",  # The list of commands is then shown without loading a Markdown parser.
    version=__version__,
    config=apply_job_file,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
    exit_on_error=False,
    print_error=False,
)
app.meta.suppress_keyboard_interrupt = False
for position, command in enumerate(COMMANDS):
    app.command(command, sort_key=position, help_format="markdown")


@app.meta.default
def _run_command(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    verbose: Annotated[bool, Parameter(group="Logging", help="Log each step on standard error.")] = False,
) -> int | None:
    with logging_to_stderr() if verbose else nullcontext():
        return app(tokens)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. Without `arguments`, it takes those of the process."""
    with guarded_streams(), warnings.catch_warnings():
        warnings.simplefilter("always", DsinkWarning)
        warnings.showwarning = _show_warning
        try:
            code = int(app.meta(arguments) or DONE)
            print(end="", flush=True)  # So that a failure to write the last lines is reported here.
            return code
        except (CycloptsError, DsinkError) as error:
            print(f"dsink: error: {printable(str(error))}", file=sys.stderr)
            return BAD_INPUT if isinstance(error, CycloptsError | InputError) else FAILED
        except MemoryError as error:
            from dsink.devices.memory import describe_exhaustion

            print(f"dsink: error: {describe_exhaustion(error)}", file=sys.stderr)
            return FAILED
        except KeyboardInterrupt:
            print("dsink: interrupted. Finished tiles are kept, and the same command continues.", file=sys.stderr)
            return INTERRUPTED


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"dsink: warning: {printable(str(message))}", file=sys.stderr)
