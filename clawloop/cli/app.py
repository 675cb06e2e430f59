"""The `clawloop` command."""

import gc
import io
import sys
from typing import Annotated

import typer

from clawloop import __version__
from clawloop.cli import comparing, configs, results, serving, sweeping, training
from clawloop.cli.output import EXIT_BAD_INPUT, EXIT_FAILED, print_error
from clawloop.core.errors import ClawloopError, ConfigError
from clawloop.core.messages import shorten

# Pretty tracebacks are off because they can show local variables, including API keys.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for group in (training, comparing, results, configs, serving, sweeping):
    app.add_typer(group.commands)


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:  # as it is when a shell asks for completions
        print(f"clawloop {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make LLM agents better from their own experience.

    Example: clawloop init dataset && clawloop run dataset.yaml --dry-run
    """


def main() -> None:
    gc.freeze()  # imported objects live until exit, so the collector need not scan them
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model's text may be beyond the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="clawloop")
    except ClawloopError as error:
        print_error(error)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, ConfigError) else EXIT_FAILED)
    except OSError as error:
        if error.filename is None:
            raise
        print_error(f"{shorten(str(error.filename), 200)}: {error.strerror}; check the path")
        sys.exit(EXIT_BAD_INPUT)
