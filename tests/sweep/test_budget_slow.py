"""One budget for all trials, workers and restarts, counted at the model."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError
from clawloop.sweep.definition import read_definition
from clawloop.sweep.records import SweepResult
from clawloop.sweep.search import sweep_into
from tests.commands import write_config
from tests.runs.test_privacy import modes
from tests.world import World, scripted, world_config


class Sweep:
    def __init__(self):
        self.calls, self._world = 0, World()

    def run(self, max_calls, *overrides, workers=1, interrupt_at=None):
        space = {"playbook.max_edits": [1, 2, 3, 4]}
        settings = {"env_config": {"tasks": 24}, "episodes_per_iter": 4, "max_concurrency": 2}
        config = world_config(
            budget={"max_calls": max_calls}, sweep={"space": space, "max_trials": 3}, **settings
        )
        definition, result = read_definition(Path(write_config(config)), overrides), SweepResult()

        async def sweep():
            task = asyncio.current_task()

            def respond(body):
                self.calls += 1
                if self.calls == interrupt_at:
                    task.cancel()
                return self._world.respond(body)

            options = {"storage": None, "workers": workers, "resume": True, "retry_failed": True}
            with scripted(respond, delay=0.002):
                await sweep_into(result, definition, lambda event: None, **options)

        with suppress(asyncio.CancelledError):
            asyncio.run(sweep())
        return result


def states(result):
    return [trial.state for trial in sorted(result.trials, key=lambda trial: trial.number)]


@pytest.mark.parametrize("workers", [1, 3])
def test_the_budget_bounds_the_whole_sweep(workers):
    result = (sweep := Sweep()).run(240, workers=workers)
    assert (result.status, states(result)) == ("completed", ["completed"] * 3)
    assert 120 < sweep.calls <= 240
    assert "max_calls: 60\n" in Path("run/best.yaml").read_text()
    assert modes("run") == {(True, 0o700), (False, 0o600)}


def test_a_restart_goes_on_within_the_share_of_the_run_that_was_cut_off():
    assert (sweep := Sweep()).run(240, interrupt_at=80).status == "interrupted"
    assert states(sweep.run(240)) == ["completed"] * 3
    assert sweep.calls <= 240


def test_a_run_that_was_lost_keeps_its_share_until_the_budget_is_raised():
    (sweep := Sweep()).run(240, interrupt_at=20)
    shutil.rmtree("run/trial-0")
    result = sweep.run(240)
    assert (result.status, states(result)) == ("completed", ["completed", "completed", "failed"])
    assert "raise it, and add --resume" in result.trials[-1].error
    assert sweep.calls <= 240

    assert states(sweep.run(420, "sweep.max_trials=4")) == ["completed"] * 4
    assert sweep.calls <= 420
    assert "max_calls: 60\n" in Path("run/best.yaml").read_text()


def test_a_budget_too_small_to_share_costs_nothing_and_can_be_fixed():
    result = (sweep := Sweep()).run(40)
    assert (result.status, sweep.calls) == ("failed", 0)
    assert "the sweep needs 4 times as much" in result.message
    assert sweep.run(240).status == "completed"


def test_a_sweep_replaces_no_config_of_the_users():
    Path("run").mkdir()
    Path("run/best.yaml").write_text("env_type: math")
    with pytest.raises(ConfigError, match="clawloop did not write it"):
        Sweep().run(240)
