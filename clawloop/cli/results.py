"""Commands that read a run directory."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from clawloop.runs.directory import load
from clawloop.runs.export import EXPORTERS


def export(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    form: Annotated[
        Literal["prompt", "messages"],
        typer.Option("--format", help="One system prompt, or the JSON messages that training sent."),
    ] = "prompt",
) -> None:
    """Print what a run learned, for use elsewhere.

    Example: clawloop export runs/tickets --format messages
    """
    policy = load(run_dir)
    print(EXPORTERS[form](policy))
    if form == "prompt" and policy.playbook.examples:
        print("Note: examples were measured as chat turns; --format messages keeps them so.", file=sys.stderr)
    if policy.weights:
        print(
            f"Note: this run's gain also needs its weights, the PEFT folder {policy.weights}", file=sys.stderr
        )
