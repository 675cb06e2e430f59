"""The public way to improve, and to check, an agent that is a Python function."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

from clawloop.config.check import as_data
from clawloop.config.draft import Draft
from clawloop.config.llm import DEFAULT_MODEL
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.events import Listener, Notice, print_event
from clawloop.core.messages import json_or
from clawloop.envs.function.config import Function, FunctionConfig
from clawloop.launch.evaluate import evaluate
from clawloop.launch.loaded import Selection
from clawloop.launch.validation import check_draft
from clawloop.runs.result import Evaluation, Result
from clawloop.train import train

_OVERRIDE = re.compile(rf"\b((?:{'|'.join(TrainConfig.model_fields)})(?:\.\w+)+)=([^\s,;]*[^\s,;.])")


def optimize(
    program: Function,
    rows: Any,
    metric: Function,
    *,
    dry_run: bool = False,
    resume: bool = False,
    on_event: Listener = print_event,
    **config: Any,
) -> Result:
    """Improve an agent on some rows, and measure its gain on others. Works in a notebook too.

    `program(row, llm)` runs the agent with a client made from `llm.base_url`, `llm.api_key` and `llm.model`.
    `metric(row, output)` returns a number or an `Outcome`. Either may be async. `rows` are dicts, a
    DataFrame, a Dataset or a file's path. Other keywords are `TrainConfig`'s, and the rest is as in `train`.
    """
    from clawloop.cli.output import summarise_run  # imports typer

    with _errors_in_python_terms():
        agent = _config(program, rows, metric, config)
        result = train(agent, dry_run=dry_run, resume=resume, on_event=on_event)
    failure = f"\nError: {result.message}" if result.status == "failed" else ""
    head, gap, rest = summarise_run(result).partition("\n\n")  # the rest quotes the user's own texts
    on_event(Notice(_in_python_terms(failure + head) + gap + rest))
    return result


def check(
    program: Function,
    rows: Any,
    metric: Function,
    *,
    min_reward: float | None = None,
    split: Selection = "test",
    on_event: Listener = print_event,
    **config: Any,
) -> Evaluation:
    """Score an agent as it is, and raise `AssertionError` unless it holds `min_reward` and `constraints`.

    The arguments are those of `optimize`. With the same rows and seed, so are the test rows.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    with _errors_in_python_terms():
        agent = _config(program, rows, metric, config)
        if min_reward is None and not agent.constraints:
            raise ConfigError("min_reward: there is nothing to check; give it, or constraints")
        evaluation = evaluate(agent, split=split, min_reward=min_reward, on_event=on_event)
    if evaluation.status != "completed":
        raise AssertionError(evaluation.message)
    return evaluation


def _config(program: Function, rows: Any, metric: Function, config: dict[str, Any]) -> TrainConfig:
    if "env_type" in config:
        raise ConfigError("env_type: the program is the environment here; remove it, or call train")
    if not isinstance(settings := config.get("env_config") or {}, dict):
        raise ConfigError("env_config: must be a dict, like {'timeout': 60}")
    if key := min(config.keys() & FunctionConfig.model_fields.keys(), default=None):
        raise ConfigError(f"{key}: is a setting of the environment; pass env_config={{{key!r}: …}}")
    if "model" in config:
        raise ConfigError("model: is a setting of a client; pass llm_clients={'task': {'model': …}}")
    rows = list(rows) if isinstance(rows, Iterator) else rows  # they are read more than once
    source = "path" if isinstance(rows, str | PathLike) else "rows"
    data = {"env_type": "function", "llm_clients": {"task": {"model": DEFAULT_MODEL}}, **as_data(config)}
    data["env_config"] = settings | {"program": program, "metric": metric, source: rows}
    return check_draft(Draft(data)).config


def _in_python_terms(text: str) -> str:
    """Return a message with these functions' arguments in place of the command's options and keys."""
    text = re.sub(r"\benv_config\.(program|rows|metric)(?=[:,])", r"\1", text)
    text = _OVERRIDE.sub(_as_keyword, text)
    return text.replace("--resume", "resume=True").replace("--split all", "split='all'")


def _as_keyword(override: re.Match[str]) -> str:
    """Return an override like `a.b=1` as the keyword argument `a={'b': 1}`."""
    (name, *keys), value = override[1].split("."), json_or(override[2], override[2])
    for key in reversed(keys):
        value = {key: value}
    return f"{name}={value!r}"


@contextmanager
def _errors_in_python_terms() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(*map(_in_python_terms, error.problems)) from error.__cause__
