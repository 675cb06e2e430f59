"""The `clawloop` command."""

import gc
import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from clawloop import __version__
from clawloop.cli.output import EXIT_BAD_INPUT, EXIT_FAILED, print_error
from clawloop.core.errors import ClawloopError, ConfigError
from clawloop.core.messages import shorten

_MODULE_OF = {
    **dict.fromkeys(["run", "eval"], "training"),
    "compare": "comparing",
    **dict.fromkeys(["report", "export"], "results"),
    **dict.fromkeys(["validate", "envs", "init", "schema", "probe"], "configs"),
    **dict.fromkeys(["serve", "train-step", "status", "rollback", "approve"], "serving"),
    **dict.fromkeys(["sweep", "worker"], "sweeping"),
}
"""The module of `clawloop.cli` that holds each command, in the order of `--help`."""


class _LazyGroup(TyperGroup):
    """A group that imports a command's module only when that command is looked up."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULE_OF)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            # An unknown name loads them all, so that typer can suggest the nearest.
            modules = [_MODULE_OF[cmd_name]] if cmd_name in _MODULE_OF else set(_MODULE_OF.values())
            loaded = typer.Typer(rich_markup_mode=None)
            for module in modules:
                loaded.add_typer(import_module(f"clawloop.cli.{module}").commands)
            self.commands.update(typer.main.get_group(loaded).commands)
        return self.commands.get(cmd_name)


# Pretty tracebacks are off because they can show local variables, including API keys.
app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:  # parsing is resilient during shell completion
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
