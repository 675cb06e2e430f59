"""The command that writes a report."""

from pathlib import Path
from typing import Annotated

import typer

from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.runs.directory import REPORT

commands = typer.Typer()

_COMPARISON = Path("comparison.html")


@commands.command()
def report(
    run_dirs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR", help="One run, or several to compare with the first."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help=f"The page. Unset, RUN_DIR/{REPORT}, or {_COMPARISON}."),
    ] = None,
) -> None:
    """Write an HTML report on a run, or compare runs. A run may still be going.

    Example: clawloop report runs/tickets -o tickets.html
    """
    from clawloop.report.page import write_report

    file = expand_home(output or (run_dirs[0] / REPORT if len(run_dirs) == 1 else _COMPARISON))
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise ConfigError(f"--output: {file} is no HTML file; give a name that ends in .html")
    if output and not file.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {file.parent}; make it, or name another")
    write_report(run_dirs, file)
    print(file)
