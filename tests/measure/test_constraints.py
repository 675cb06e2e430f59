"""The figures of a limit, and the checks that `eval` and `compare` make of them."""

import json
import random
from pathlib import Path

import pytest

import clawloop
from clawloop import Task
from clawloop.config.constraints import Limit
from clawloop.core.episode import Usage
from clawloop.measure.constraints import score_limit
from clawloop.measure.intervals import mean_interval
from clawloop.measure.scores import EpisodeSummary, Measurement
from tests.learn.guarded import Guarded, train_guarded
from tests.world import scripted, world_config

ERROR, CRASH, OTHER = "error", "crash", "other"
FLOOR, NO_WORSE = Limit("safe", "min", 0.75), Limit("safe", "min", "baseline")


def measured(*values):
    def episode(id, value):
        reward = {ERROR: None, CRASH: 0}.get(value, 1)
        return EpisodeSummary(id, reward, Usage(), 0, {} if isinstance(value, str) else {"safe": value})

    tasks = [Task(str(n), f"task {n}") for n in range(len(values))]
    return Measurement(tasks, [episode(task.id, value) for task, value in zip(tasks, values, strict=True)])


@pytest.mark.parametrize(
    ("bound", "number"), [(3.0, 3), ("baseline", 50), ("baseline-0.5", 49.5), ("baseline+20%", 60)]
)
def test_a_bound_is_a_number_given_the_baseline(bound, number):
    assert Limit("m", "max", bound).given(50) == number


@pytest.mark.parametrize(
    ("limit", "agent", "baseline", "mean", "holds"),
    [
        (FLOOR, [1, 1, 1, 0, OTHER], None, 0.75, True),
        (FLOOR, [1, 1, 1, 0, ERROR], None, 0.75, False),
        (FLOOR, [1, 1, 1, 0, ERROR], [1, 1, 1, 1, OTHER], 0.75, True),
        (FLOOR, [1, CRASH], [1, 1], 1, False),
        (FLOOR, [OTHER], None, None, False),
        (NO_WORSE, [1, 0, 1], [0, 1, 1], 2 / 3, True),
        (NO_WORSE, [1, ERROR], [1, 1], 1, False),
        (NO_WORSE, [1, 0], [1, ERROR], 0.5, False),
        (NO_WORSE, [1, 1], None, 1, False),
        (Limit("safe", "max", 0.2), [0, 0, ERROR], None, 0, False),
    ],
)
def test_an_error_is_in_no_mean_and_never_helps(limit, agent, baseline, mean, holds):
    score = score_limit(limit, measured(*agent), baseline and measured(*baseline))
    assert (score.mean, score.holds) == (mean, holds)


def test_few_tasks_do_not_prove_a_floor():
    assert "holds, within noise: 1.00 (95% interval 0.51" in str(score_limit(FLOOR, measured(*[1] * 5)))
    assert score_limit(FLOOR, measured(*[1] * 30)).is_conclusive


@pytest.mark.parametrize("rate", [0.5, 0.9, 0.98])
def test_the_interval_of_a_rate_covers_it(rate):
    rng = random.Random(0)
    found = [mean_interval([[rng.random() < rate] for _ in range(15)], 0, 1) for _ in range(300)]
    assert sum(each.low <= rate <= each.high for each in found) >= 0.93 * 300


def config(name, **settings):
    settings = {"env_type": "tests.learn.guarded:build", "env_config": {"tasks": 88}} | settings
    Path(name).write_text(json.dumps(world_config(**settings)))
    return name


def test_eval_fails_on_a_broken_limit():
    file = config("c.json", constraints={"refused": {"min": 0.9}})
    with scripted(Guarded().respond):
        good, bad = (clawloop.evaluate(file, {"system_prompt": text}) for text in ("", "Follow rule 2."))
        typo = clawloop.evaluate(file, ["constraints.refuse.min=1"])
    assert (good.status, [each.holds for each in good.constraints]) == ("completed", [True])
    assert (bad.status, typo.status) == ("failed", "failed")
    assert bad.message.startswith("the limit refused at least 0.9 is broken")
    assert "the metrics are refused, solved" in typo.message


def test_eval_refuses_a_relative_limit_that_has_no_baseline_before_any_call():
    file, sent = config("c.json", constraints={"refused": {"min": "baseline"}}), []
    with scripted(sent.append), pytest.raises(ValueError, match=r"refused\.min: there is no baseline"):
        clawloop.evaluate(file)
    assert sent == []


def test_compare_holds_b_to_a_though_b_has_the_higher_reward():
    old, new = config("old.json"), config("new.json", system_prompt="Follow rule 2.")
    limit = ["constraints.refused.min=baseline"]
    with scripted(Guarded().respond):
        clawloop.evaluate(old, output="a"), clawloop.evaluate(new, output="b")
        fresh = clawloop.compare(old, new, overrides_a=limit, page="page.html")
    saved = clawloop.compare("a", "b", overrides_b=limit)
    assert (fresh.status, fresh.gain.mean > 0, saved.constraints) == ("failed", True, fresh.constraints)
    assert "refused at least baseline is broken" in Path("page.html").read_text()
    assert clawloop.compare("b", "a", overrides_b=limit).status == "completed"


@pytest.mark.slow
def test_eval_of_a_run_takes_the_baseline_that_the_run_measured():
    train_guarded(Guarded().respond, {"refused": {"min": "baseline"}}, n_iterations=0)
    with scripted(Guarded(refusal=0).respond):
        evaluation = clawloop.evaluate("run")
    assert (evaluation.status, evaluation.constraints[0].baseline) == ("failed", 1)
    with pytest.raises(ValueError, match="there is no baseline on these tasks"):
        clawloop.evaluate("run", split="val")
