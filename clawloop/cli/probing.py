"""The command that checks what a config can reach."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from clawloop.cli.arguments import AsJson, ConfigPath, Overrides
from clawloop.cli.output import EXIT_BAD_INPUT, EXIT_FAILED
from clawloop.core.concurrency import run_blocking
from clawloop.core.events import printable
from clawloop.launch.validation import load_config

commands = typer.Typer()


@commands.command()
def probe(
    config: ConfigPath,
    overrides: Overrides = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=86_400, help="Seconds for all the checks.")] = 30.0,
    as_json: AsJson = False,
) -> None:
    """Check that the environment and each model answer. Makes one short call to each model.

    Example: clawloop probe dataset.yaml --timeout 10
    """
    from clawloop.launch.probe import probe

    with redirect_stdout(sys.stderr):  # the user's modules may print
        findings = run_blocking(probe(load_config(config, overrides or []), timeout))
    failed = [finding for finding in findings if not finding.ok]
    for finding in findings:
        line = f"{'ok' if finding.ok else 'FAILED':<8}{finding.name}: {finding.detail}"
        print(printable(line), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps({"ok": not failed, "findings": [each.model_dump() for each in findings]}, indent=2))
    if failed:
        raise typer.Exit(EXIT_BAD_INPUT if all(finding.is_bad_input for finding in failed) else EXIT_FAILED)
