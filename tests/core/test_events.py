from clawloop import events
from tests.commands import read_lines
from tests.report.runs import small_run
from tests.world import World, train_in


def test_events_carry_the_runs_figures_and_its_lines():
    heard = []
    result = small_run(events=heard)
    plan, baseline, step, dropped, kept, final = shown = [
        event for event in heard if str(event) and type(event) is not events.Notice
    ]
    assert [type(event).__name__ for event in shown] == [
        *("Planned", "Scored", "StepFinished", "EditJudged", "EditJudged", "Scored")
    ]
    assert heard[0] is plan
    assert plan.tasks == {"train": 4, "val": 8, "test": 12}
    assert f"about {plan.expected_calls} model calls" in str(plan)
    assert baseline == events.Scored("Baseline: 0.27 on 11 test tasks", "baseline", 0, "test", 3 / 11, 11, 1)
    assert (final.agent, final.step, final.reward) == ("final", 1, result.final.reward)
    assert (dropped.kept, dropped.wins, dropped.gain) == (False, 0, 0)
    assert (kept.kept, kept.step, kept.losses) == (True, 1, 0)
    assert 0 < kept.wins <= kept.episodes
    assert 0.3 < kept.gain <= 1
    [line] = read_lines("run/metrics.jsonl")
    assert step.metrics.items() <= line.items()
    assert str(step).startswith("Iteration 1: train reward")
    assert str(step).endswith(f"; {step.spent.calls} calls so far")
    assert sum(isinstance(event, events.EpisodeFinished) for event in heard) == result.episodes.total


def test_a_step_that_only_tries_edits_has_no_train_reward():
    heard = []
    train_in(World().respond, events=heard, env_config={"tasks": 40}, budget={"max_calls": 70})
    first, *later = [event for event in heard if isinstance(event, events.StepFinished)]
    only_trials = [step for step in later if step.metrics["train_reward"] is None and step.metrics["trials"]]
    assert first.metrics["train_reward"] is not None
    assert only_trials
    assert all(f"tried edits in {step.metrics['trials']} episode" in str(step) for step in only_trials)
