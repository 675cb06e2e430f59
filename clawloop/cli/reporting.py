"""The command that writes a report."""

from pathlib import Path
from typing import Annotated

import typer

from clawloop.core.files import expand_home
from clawloop.report import check_page_path
from clawloop.runs.layout import REPORT

commands = typer.Typer()

COMPARISON = Path("comparison.html")


@commands.command()
def report(
    run_dirs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR", help="One run, or several to compare with the first."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help=f"The page. Unset, RUN_DIR/{REPORT}, or {COMPARISON}."),
    ] = None,
) -> None:
    """Write an HTML report on a run, or compare runs. A run may still be going.

    Example: clawloop report runs/tickets -o tickets.html
    """
    from clawloop.report.page import write_report

    file = expand_home(output or (run_dirs[0] / REPORT if len(run_dirs) == 1 else COMPARISON))
    if output or file.exists():
        check_page_path(file)
    write_report(run_dirs, file)
    print(file)
