"""The commands that write and check a config: validate, envs, init, schema and probe."""

import inspect
import json
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from clawloop.cli.arguments import AsJson, ConfigPath, Overrides
from clawloop.cli.output import EXIT_BAD_INPUT, EXIT_FAILED
from clawloop.core.concurrency import run_blocking
from clawloop.core.errors import ConfigError
from clawloop.core.events import printable
from clawloop.envs.dataset.starter import DataToSurvey
from clawloop.envs.registry import env_names, find_builder
from clawloop.launch.presets import json_schema, write_starter
from clawloop.launch.validation import check_draft, draft_of, load_config
from clawloop.serve.config import load_live_config

commands = typer.Typer()


@commands.command()
def validate(config: ConfigPath, overrides: Overrides = None) -> None:
    """Report every problem in a config at once. Calls nothing, and needs no key.

    Example: clawloop validate dataset.yaml n_iterations=5
    """
    draft = draft_of(config, overrides or [])
    only_serves = "serve" in draft.data and "env_type" not in draft.data
    if not only_serves:
        check_draft(draft)
    if only_serves or draft.data.get("serve") is not None:
        load_live_config(config, overrides or [])
    if draft.data.get("sweep") and config.is_file():
        from clawloop.sweep.definition import read_definition

        read_definition(config, overrides or [])
    print(f"{config} is valid.")


@commands.command()
def envs() -> None:
    """List the environments, built in or from installed packages.

    Example: clawloop envs
    """
    for name in env_names():
        try:
            summary = (inspect.getdoc(find_builder(name)) or "").partition("\n")[0]
        except ConfigError as error:
            summary = f"(broken: {error})"
        print(f"{name:<12}{summary}".rstrip())


@commands.command()
def init(
    env: Annotated[
        str,
        typer.Argument(
            metavar="ENV", help="A name from `clawloop envs`, or module:function.", autocompletion=env_names
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to write. Unset, ENV.yaml.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="FILE", help="For dataset: fit it to this file, folder or hf:owner/name."
        ),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The text encoding of --from, like windows-1250.")
    ] = None,
    part: Annotated[
        str | None, typer.Option("--sheet", "--subset", help="The sheet or Hugging Face subset to read.")
    ] = None,
) -> None:
    """Write a commented config. Also writes the JSON Schema that editors check it with.

    Example: clawloop init dataset -o tickets.yaml
    """
    if not source and (encoding or part or source == ""):
        raise ConfigError("--from: is missing; name the data to look at")
    target = output or Path(f"{env.partition(':')[0]}.yaml")
    data = DataToSurvey(source, encoding, part) if source else None
    files, preview = write_starter(env, target, data)
    if preview:
        print(printable(preview), end="\n\n")
    print(f"Wrote {', '.join(map(str, files))}")
    print(f"Try it: clawloop run {shlex.quote(str(target))} --dry-run")


@commands.command()
def schema() -> None:
    """Print the JSON Schema of a config.

    Example: clawloop schema > clawloop.schema.json
    """
    print(json.dumps(json_schema(), indent=2))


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
