"""Trials, as lines for a person."""

from clawloop.config.sweep import label_of
from clawloop.sweep.records import Params, Trial


def describe_params(params: Params) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={label_of(value)}"
        for key, value in params.items()
    )


def describe_start(trial: Trial) -> str:
    again = f", attempt {trial.attempt}" if trial.attempt > 1 else ""
    return f"{trial.name}{again}: {describe_params(trial.params)}"


def describe_ending(trial: Trial) -> str:
    if trial.state == "queued":
        return f"{trial.name} is back in the queue" + (f": {trial.error}." if trial.error else ".")
    if trial.state == "failed":
        return f"{trial.name} failed: {trial.error}"
    return f"{trial.name} {trial.state}: {trial.split} {trial.score.mean:.3f}"
