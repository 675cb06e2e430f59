"""Commands that run episodes."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from clawloop.cli.arguments import AsJson, DryRun, Overrides
from clawloop.cli.output import reporting, summarise_evaluation, summarise_run
from clawloop.core.concurrency import run_blocking
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.launch.evaluate import evaluate_into
from clawloop.launch.loaded import LoadedAgent
from clawloop.launch.presets import DEMO
from clawloop.launch.training import train_into
from clawloop.launch.validation import load_config
from clawloop.runs.result import Evaluation, Result

commands = typer.Typer()


@commands.command()
def run(
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="A config, or a run directory to resume. Unset, the math preset."
        ),
    ] = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in output_dir.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train an agent, and measure its gain on held-out tasks.

    Example: clawloop run dataset.yaml output_dir=runs/tickets n_iterations=2
    """
    if config == "":  # as from a variable that is not set
        raise ConfigError("CONFIG: is empty; name a config, or leave it out for the math preset")
    overrides = overrides or []
    if config and "=" in config and not os.path.exists(config):  # noqa: PTH110 (Path's raises on a long name)
        overrides = [config, *overrides]
        config = None
    with redirect_stdout(sys.stderr):  # loading imports the user's modules
        loaded = load_config(config or DEMO, overrides)
    result = Result()
    with reporting(result, summarise_run, as_json) as emit:
        run_blocking(train_into(result, loaded, dry_run=dry_run, resume=resume, emit=emit))


@commands.command("eval")
def evaluate(
    source: Annotated[
        Path, typer.Argument(metavar="CONFIG|RUN_DIR", help="A config's bare agent, or a run's.")
    ],
    overrides: Overrides = None,
    split: Annotated[Literal["test", "val", "train", "all"], typer.Option(help="The tasks to run.")] = "test",
    min_reward: Annotated[
        float | None, typer.Option(help="Exit 1 unless the reward is at least this.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder that keeps the episodes, so none is paid for twice."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score an agent without training it. Writes only to --output.

    Example: clawloop eval runs/tickets --split val --min-reward 0.8
    """
    with redirect_stdout(sys.stderr):
        agent = LoadedAgent.load(source, overrides or [])
    evaluation = Evaluation(split=split)
    with reporting(evaluation, summarise_evaluation, as_json) as emit:
        folder = output and expand_home(output)
        run_blocking(evaluate_into(evaluation, agent, split, emit, output=folder, min_reward=min_reward))
