import pytest

from clawloop import Needs, Outcome, Task, TrainConfig, register_env, train
from clawloop.cli.output import summarise_evaluation, summarise_run
from clawloop.measure.scores import pass_hat_k
from tests.envs.scoring import evaluate

CONFIG = {"env_type": "quiz", "llm_clients": {"task": {"model": "m", "dry_run_role": "task"}}}


class Quiz:
    """Easy tasks are always solved, hard ones every other time, and broken ones never scored."""

    benchmark = "quiz 1.2"

    def __init__(self):
        self.tried = set()

    async def run_episode(self, task, agent):
        if task.category == "broken":
            raise OSError("no answer key")
        second_try = task.id in self.tried
        self.tried ^= {task.id}
        return Outcome(float(task.category == "easy" or second_try))

    def do_nothing(self, tasks):
        return [float(task.id in ("easy 0", "broken 0")) for task in tasks]


def register(adapter, categories=("easy", "hard", "broken")):
    tasks = [Task(f"{name} {n}", f"{name} {n}", category=name) for name in categories for n in range(4)]
    register_env("quiz", needs=lambda _: Needs(trials=2))(lambda config, clients: (adapter, tasks))


def test_pass_hat_k_by_hand():
    assert pass_hat_k([[1, 0, 1 - 1e-7, 0.9]]) == pytest.approx({1: 1 / 2, 2: 1 / 6, 3: 0, 4: 0})
    assert pass_hat_k([[1, 1], [0]]) == {1: 0.5, 2: 1}
    assert pass_hat_k([[7.5]]) is None
    assert pass_hat_k([]) is None


def test_any_environment_can_put_its_score_in_context():
    register(Quiz())
    evaluation, _ = evaluate(CONFIG)
    assert (evaluation.reward, evaluation.n, evaluation.errors) == (0.75, 8, 8)
    assert (evaluation.pass_hat_k, evaluation.do_nothing) == ({1: 0.75, 2: 0.5}, 1 / 8)
    assert evaluation.model_dump()["by_category"] == {
        "easy": {"reward": 1, "n": 4, "do_nothing": 0.25},
        "hard": {"reward": 0.5, "n": 4, "do_nothing": 0},
    }
    lines = [" ".join(line.split()) for line in summarise_evaluation(evaluation).splitlines()]
    assert lines[2].endswith("pass^1 0.750, pass^2 0.500")
    assert lines[3].startswith("Do nothing 0.125")
    assert lines[4] == "Benchmark quiz 1.2"
    assert lines[-3:] == ["Category tasks reward do nothing", "easy 4 1.000 0.250", "hard 4 0.500 0.000"]


def test_a_failed_do_nothing_score_loses_nothing_else(caplog):
    adapter = Quiz()
    adapter.do_nothing = lambda tasks: [0.0]
    register(adapter, ["easy", "hard"])
    result = train(TrainConfig(**CONFIG, n_iterations=1, episodes_per_iter=2), on_event=lambda event: None)
    assert (result.status, result.final.reward, result.final.do_nothing) == ("completed", 0.75, None)
    assert "do-nothing score could not be measured" in caplog.text
    assert summarise_run(result).splitlines()[-3].split() == ["Category", "tasks", "baseline", "final"]


def test_only_the_largest_categories_are_printed():
    register(Quiz(), [f"kind\n{n}" for n in range(30)])
    evaluation, _ = evaluate(CONFIG)
    assert len(evaluation.by_category) == 30
    assert summarise_evaluation(evaluation).endswith("and 5 more, in the JSON result")
