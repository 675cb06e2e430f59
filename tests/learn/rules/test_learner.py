"""The learner in the real loop, with scripted models."""

import itertools
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

import clawloop
from benchmarks.gepa_simulated import run_clawloop
from clawloop.agent.policy import Policy
from clawloop.cli.output import summarise_run
from clawloop.config.train import PlaybookConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.events import PhaseStarted
from clawloop.learn.rules.briefing import Briefing, build_prompt
from clawloop.learn.rules.memory import Observation
from clawloop.learn.rules.texts import Texts
from clawloop.llm.protocol import Reply, TransientError
from tests.commands import read_lines
from tests.report.runs import Page
from tests.world import World, train_in, world_config
from tests.world import build as build_quiz

NO_EXAMPLES = {"max_examples": 0}
RULES = [f"Follow rule {kind}." for kind in range(6)]


def kept_rules():
    return [rule.text for rule in clawloop.load("run").playbook.rules]


def inputs_of(split):
    return {task["input"] for task in read_lines("run/tasks.jsonl") if task["split"] == split}


def with_reflector(reflect, prompts=None):
    world = World(failure_rate=0)

    def respond(body):
        if body["model"] == "task":
            return world.respond(body)
        if prompts is not None:
            prompts.append(body["messages"][-1]["content"])
        return reflect(body)

    return respond


def adds(*texts):
    return lambda body: json.dumps({"edits": [{"op": "add", "text": text} for text in texts]})


@pytest.mark.slow
def test_the_good_edit_in_a_bad_batch_is_kept_and_the_reflector_hears_what_failed():
    prompts = []
    reflect = adds("Useless advice.", "Follow rule 1.", "Harmful advice.", "follow rule 1")
    result = train_in(with_reflector(reflect, prompts), n_iterations=3, playbook=NO_EXAMPLES)
    assert kept_rules() == ["Follow rule 1."]
    assert (result.edits.tried, result.edits.kept) == (3, 1)
    assert re.search(r"already rejected\n(.*\n)?.*Harmful advice", prompts[-1])
    assert all(
        part in prompts[-1]
        for part in ("tokens)\n- Follow rule 1.", "## Success", "Feedback: It needed rule")
    )
    assert "needed rule 1" not in prompts[-1]


@pytest.mark.slow
def test_a_kept_rule_shows_what_was_seen_with_it_and_without():
    train_in(with_reflector(adds("Follow rule 1.")), budget={"max_calls": 300}, playbook=NO_EXAMPLES)
    [evidence] = [edit["evidence"] for edit in read_lines("run/edits.jsonl") if edit["verdict"] == "kept"]
    assert (evidence["finding"], {int(id[1:]) % 6 for id in evidence["mended"]}) == ("better", {1})
    runs = [each for each in read_lines("run/episodes.jsonl") if each["task_id"] in evidence["mended"]]
    rewards = [each["reward"] for each in runs if each["purpose"] in ("practice", "trial")]
    assert evidence["seen"] == {
        "tasks": len(evidence["mended"]),
        "on": rewards.count(1),
        "off": rewards.count(0),
        "reward_on": 1,
        "reward_off": 0,
        "faults": ["It needed rule 1."],
    }


def test_every_good_rule_of_one_reflection_is_kept():
    reflect = adds("Harmful advice.", *RULES[:4])
    train_in(with_reflector(reflect), budget={"max_calls": 400}, playbook=NO_EXAMPLES)
    assert kept_rules() == RULES[:4]


def by_prompt(reflect, solves):
    def respond(body):
        if body["model"] == "reflector":
            return reflect(body)
        _, number, *_, kind = body["messages"][-1]["content"].split()
        return "right" if solves(body["messages"][0]["content"], number, kind) else "wrong"

    return respond


@pytest.mark.slow
def test_an_edit_that_breaks_more_than_it_mends_is_dropped():
    def solves(prompt, number, kind):
        return kind in ("3" if "Mend 3" in prompt else "45") + ("012" if "Mend 012" in prompt else "")

    train_in(
        by_prompt(adds("Mend 012.", "Mend 3 and break 45."), solves),
        budget={"max_calls": 400},
        playbook=NO_EXAMPLES,
    )
    assert kept_rules() == ["Mend 012."]


@pytest.mark.slow
def test_a_rule_that_mends_only_its_own_row_is_dropped():
    def reflect(body):
        number = re.search(r"Task (\d\d+) of kind [1-5]", body["messages"][-1]["content"])[1]
        return adds(f"Task {number} is right.", "Follow rule 0.")(body)

    def solves(prompt, number, kind):
        return f"Task {number} is right" in prompt or f"Follow rule {kind}" in prompt

    train_in(by_prompt(reflect, solves), budget={"max_calls": 350}, playbook=NO_EXAMPLES)
    assert kept_rules() == ["Follow rule 0."]


@pytest.mark.slow
def test_rules_that_help_only_together_are_kept_together():
    def solves(prompt, number, kind):
        return kind in "01" or ("the date" in prompt and "the name" in prompt)

    reflect = adds("Give the date.", "Smile.", "Give the name.")
    train_in(by_prompt(reflect, solves), budget={"max_calls": 300}, playbook=NO_EXAMPLES)
    assert kept_rules() == ["Give the date.", "Give the name."]


def test_an_edit_cannot_win_by_erroring_on_the_hard_tasks():
    def solves(prompt, number, kind):
        if "Give up" in prompt and kind not in "01":
            raise EpisodeError("timed out")
        return kind in "01"

    result = train_in(by_prompt(adds("Give up."), solves), n_iterations=2, playbook=NO_EXAMPLES)
    assert (result.edits.tried, result.edits.kept) == (1, 0)


@pytest.mark.slow
def test_the_playbook_stays_within_its_limit():
    reflect = adds(*RULES[:5], "word " * 100)
    train_in(with_reflector(reflect), budget={"max_calls": 300}, playbook=NO_EXAMPLES | {"max_tokens": 20})
    assert 0 < clawloop.load("run").playbook.tokens <= 20
    assert any("limit of 20 tokens" in edit.get("reason", "") for edit in read_lines("run/edits.jsonl"))


@pytest.mark.slow
def test_25_examples_and_five_dollars_learn_and_stop_when_more_would_not_help():
    prices = {"input_price": 0.15, "output_price": 0.6}
    clients = {role: client | prices for role, client in world_config()["llm_clients"].items()}
    result = train_in(
        World(failure_rate=0.05).respond, env_config={"tasks": 25}, llm_clients=clients, budget={"max_usd": 5}
    )
    assert (result.status, result.usage.usd < 1) == ("completed", True)
    assert result.gain.low < result.gain.mean <= result.gain.high
    assert len(kept_rules()) >= 3
    assert set(kept_rules()) <= set(RULES)


@pytest.mark.slow
def test_14_rules_among_40_labels_are_kept_within_1500_calls():
    assert 0.65 + 0.35 * run_clawloop("40 labels", seed=0, calls=1500).share >= 0.95


@pytest.mark.parametrize("in_val", [False, True])
def test_the_reflector_reads_no_test_task_nor_a_val_task_that_the_user_chose(in_val):
    @clawloop.register_env("pinned")
    def build(config, llm_clients):
        adapter, tasks = build_quiz(config, llm_clients)
        return adapter, [replace(task, split="val") if n < 60 else task for n, task in enumerate(tasks)]

    prompts, settings = [], {"env_type": "pinned"} if in_val else {}
    train_in(with_reflector(adds("Follow rule 1."), prompts), n_iterations=4, **settings)
    shown = set(re.findall(r"Task \d+ of kind \d", "".join(prompts)))
    assert shown & inputs_of("train")
    assert not shown & inputs_of("test")
    assert bool(shown & inputs_of("val")) != in_val


@pytest.mark.parametrize("max_examples", [0, 1])
def test_a_success_becomes_an_example_if_examples_are_allowed(max_examples):
    def respond(body):
        if body["model"] == "reflector":
            return '{"edits": []}'
        return (
            "right" if len(body["messages"]) > 1 or body["messages"][-1]["content"][-1] in "01" else "wrong"
        )

    result = train_in(respond, n_iterations=2, playbook={"max_examples": max_examples})
    examples = clawloop.load("run").playbook.examples
    train = {task["id"] for task in read_lines("run/tasks.jsonl") if task["split"] == "train"}
    assert [example.task_id in train for example in examples] == [True] * max_examples
    assert (result.final.reward == 1) == bool(max_examples)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply("Follow rule 1.", finish_reason="length"), "was cut off; raise"),
        (Reply(""), "held no edit"),
        (Reply("I’m sorry, but I can’t help with that."), "held no edit"),
        (Reply("Unfortunately I am unable to assist."), "held no edit"),
        (
            Reply("1. Begin it with a verb, and make it suit every task.\n2. ## Failure 1 (reward 0)"),
            "no edit",
        ),
    ],
)
def test_an_unusable_reflector_is_soon_left_alone_and_becomes_the_headline(reply, cause):
    prompts = []
    result = train_in(with_reflector(lambda body: reply, prompts), n_iterations=50, playbook=NO_EXAMPLES)
    assert (len(prompts), result.edits.tried, result.final) == (3, 0, result.baseline)
    assert result.iterations <= 3
    assert result.gain.model_dump() == {"mean": 0, "low": 0, "high": 0}
    assert cause in summarise_run(result).strip().splitlines()[0]
    assert cause in Page("run/report.html")["verdict"][:160]


def test_a_prompt_too_long_for_the_reflector_is_shortened():
    def reflect(body):
        if len(body["messages"][-1]["content"]) > 1700:
            raise EpisodeError("context length exceeded")
        return "Follow rule 1."

    assert train_in(with_reflector(reflect), n_iterations=1).edits.kept == 1


def test_a_reflector_that_keeps_failing_fails_the_run():
    def reflect(body):
        raise TransientError("503", retry_after=3600)

    result = train_in(with_reflector(reflect))
    assert (result.status, result.iterations) == ("failed", 0)
    assert "503" in result.message


def test_long_traces_are_shortened_to_fit_and_keep_their_ends():
    messages = [{"role": "user", "content": "START" + "x" * 9000}] * 50 + [
        {"role": "assistant", "content": "END"}
    ]
    episode = Episode(
        task_id="t", split="train", policy="", playbook="", reward=0, feedback="WHY", messages=messages
    )
    briefing = Briefing(Policy(), Texts("", []), [episode] * 10, [episode] * 10, [], "")
    prompt = build_prompt(briefing, PlaybookConfig(), room=8000)[-1]["content"]
    assert len(prompt) < 10_000
    assert prompt.count("START") >= prompt.count("END") == prompt.count("Feedback: WHY") >= 10


@pytest.mark.slow
def test_faults_that_show_one_at_a_time_are_fixed_one_after_another():
    assert run_clawloop("one error at a time", seed=0, calls=100).share > 0.8


@pytest.mark.slow
def test_a_grader_that_gives_10_or_2_and_no_feedback_teaches_as_well():
    class Marks:
        async def run_episode(self, task, agent):
            reply = await agent.chat([{"role": "user", "content": task.input}])
            return clawloop.Outcome(10 if reply.content == "right" else 2)

    clawloop.register_env("marks")(lambda config, clients: (Marks(), build_quiz(config, clients)[1]))
    settings = {"env_type": "marks", "budget": {"max_calls": 300}, "playbook": NO_EXAMPLES}
    assert train_in(with_reflector(adds(*RULES)), **settings).final.reward == 10


@pytest.mark.slow
def test_another_order_of_the_same_rules_takes_over_if_it_does_better():
    def solves(prompt, number, kind):
        return f"rule {kind}" in prompt or 0 <= prompt.find("rule 2") < prompt.find("rule 0")

    result = train_in(by_prompt(adds(*RULES[:3]), solves), budget={"max_calls": 500}, playbook=NO_EXAMPLES)
    assert (sorted(kept_rules()), result.final.reward) == (RULES[:3], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("merged", "is_kept"), [("Follow rule 0, rule 1, rule 2.", True), ("Follow rule 0, 1, 2.", False)]
)
def test_a_shorter_playbook_takes_over_only_if_it_scores_the_same(merged, is_kept):
    def reflect(body):
        return merged if "shorter list" in body["messages"][0]["content"] else adds(*RULES[:3])(body)

    respond = by_prompt(reflect, lambda prompt, number, kind: f"rule {kind}" in prompt)
    train_in(respond, budget={"max_calls": 500}, playbook=NO_EXAMPLES)
    assert sorted(kept_rules()) == ([merged] if is_kept else RULES[:3])
    assert ("on trust" in Page("run/report.html")["learned"].partition(merged)[2]) == is_kept


@pytest.mark.slow
def test_settled_edits_stay_and_are_reported_when_the_model_starts_afresh(monkeypatch):
    monkeypatch.setattr("clawloop.learn.rules.planner.CANDIDATES", (2, 2))

    def reflect(body):
        kinds = dict.fromkeys(re.findall(r"It needed rule (\d)", body["messages"][-1]["content"]))
        return adds(*(RULES[int(kind)] for kind in [*kinds][:2]))(body)

    result = train_in(with_reflector(reflect), budget={"max_calls": 400}, playbook=NO_EXAMPLES)
    assert json.loads(Path("run/checkpoints/state.json").read_text())["learners"]["playbook"]["settled"]
    assert (sorted(kept_rules()), result.edits.kept, result.final.reward) == (RULES, 6, 1)


def test_a_list_that_is_cut_off_keeps_its_whole_lines():
    reply = Reply("1. Follow rule 1.\n2. Follow rule 2.\n3. Follow rule 3", finish_reason="length")
    train_in(with_reflector(lambda body: reply), budget={"max_calls": 250}, playbook=NO_EXAMPLES)
    assert kept_rules() == RULES[1:3]


def test_short_feedback_is_grouped_beside_its_requests_and_without_the_wrong_replies():
    def task_for(*cases):
        fields = {"task_id": "t", "split": "train", "policy": "", "playbook": "", "reward": 0}
        failures = [
            Episode(**fields, feedback=said, messages=[{"role": "user", "content": asked}, wrong])
            for asked, said in cases
        ]
        briefing = Briefing(Policy(), Texts("", [], ()), failures, [], [], "", is_plain=True)
        return build_prompt(briefing, PlaybookConfig(), 9000)[-1]["content"].rpartition("Feedback: ")[2]

    wrong = {"role": "assistant", "content": "Tulip"}
    demands = task_for(("PIN?", "No date."), ("Rate?", "Too long."), ("Age?", "No date. Too long. Rude."))
    assert "said\n- No date.\n- Too long.\n- Rude.\n" in demands
    assert "suit every task" in demands
    task = task_for(("PIN?", "No. It is Onyx."), ("Rate?", "No. It is Maple."), ("Age?", "No. It is Onyx."))
    assert '- On all: No.\n- On "PIN?": It is Onyx.\n- On "Age?": It is Onyx.\n- On "Rate?": It is' in task
    assert '"If the message is about"' in task
    assert "Tulip" not in task
    assert "each cause" in task_for(("PIN?", "It is Onyx."), ("Rate?", ""))


@pytest.mark.slow
def test_rules_that_the_reflector_repeats_are_tried_whole_in_another_order():
    def solves(prompt, number, kind):
        rules = re.findall(r"Follow rule (\d)", prompt)
        return kind in rules and (kind == "0" or rules != sorted(rules))

    train_in(by_prompt(adds(*RULES[:5]), solves), budget={"max_calls": 250}, playbook=NO_EXAMPLES)
    assert sorted(kept_rules()) == RULES[:5]
    assert kept_rules() != RULES[:5]


@pytest.mark.parametrize("price", [{}, {"input_price": 1, "output_price": 1}])
def test_a_reflector_with_no_price_is_first_asked_for_a_plain_list_and_each_kind_gets_a_turn(price):
    prompts = []
    clients = {"task": {"model": "task"}, "reflector": {"model": "reflector", **price}}
    train_in(with_reflector(lambda body: "", prompts), llm_clients=clients, playbook=NO_EXAMPLES)
    assert ["JSON" in each for each in prompts] == [bool(price), bool(price), True]


@pytest.mark.slow
def test_a_run_that_is_cut_off_in_the_race_resumes_to_the_same_playbook():
    def solves(prompt, number, kind):
        is_helped = f"rule {kind}" in prompt or 0 <= prompt.find("rule 2") < prompt.find("rule 0")
        is_by_chance = random.Random(prompt + number).random() < 0.3
        return random.Random(number + prompt).random() < 0.4 if is_by_chance else is_helped

    def reflect(body):
        return adds(
            *RULES[:3], f"Useless advice {random.Random(body['messages'][-1]['content']).getrandbits(20)}."
        )(body)

    def cut_off(body):
        if PhaseStarted("Comparing whole playbooks") in events and next(race_calls) >= 25:
            raise RunFailed("cut off")
        return respond(body)

    respond, events, race_calls = by_prompt(reflect, solves), [], itertools.count()
    settings = {"budget": {"max_calls": 500}, "playbook": NO_EXAMPLES, "max_concurrency": 4, "seed": 1}
    unbroken = train_in(respond, output_dir="unbroken", **settings)
    assert train_in(cut_off, events=events, **settings).status == "failed"
    assert train_in(respond, resume=True, **settings).final.reward == unbroken.final.reward
    assert clawloop.load("run").playbook == clawloop.load("unbroken").playbook


@pytest.mark.slow
def test_a_model_that_fills_up_between_steps_does_not_end_learning():
    numbers = itertools.count()
    respond = by_prompt(
        lambda body: adds(*(f"Useless advice {next(numbers)}." for _ in range(5)))(body),
        lambda prompt, number, kind: kind in "012",
    )
    settings = {"budget": {"max_calls": 5000}, "n_iterations": 60, "env_config": {"tasks": 120}}
    assert train_in(respond, playbook=NO_EXAMPLES, **settings).status == "completed"


@pytest.mark.slow
def test_edits_are_still_pruned_once_the_reflector_is_too_dear():
    numbers, clients = itertools.count(), world_config()["llm_clients"]
    clients["task"] |= {"input_price": 0.1, "output_price": 0.4}
    clients["reflector"] |= {"input_price": 15, "output_price": 75}
    respond = by_prompt(
        lambda body: adds(*RULES[:3], f"Useless advice {next(numbers)}.")(body),
        lambda prompt, number, kind: f"rule {kind}" in prompt,
    )
    train_in(respond, budget={"max_usd": 0.16}, playbook=NO_EXAMPLES, llm_clients=clients)
    assert sorted(kept_rules()) == RULES[:3]


@pytest.mark.slow
def test_an_edit_that_makes_episodes_error_is_reported_as_worse():
    def respond(body):
        if body["model"] == "task" and "Harmful" in body["messages"][0]["content"]:
            raise EpisodeError("the prompt was refused")
        return with_reflector(adds("Follow rule 1.", "Harmful advice."))(body)

    train_in(respond, budget={"max_calls": 400}, playbook=NO_EXAMPLES)
    [seen] = [each["evidence"] for each in read_lines("run/edits.jsonl") if each["verdict"] == "rejected"]
    assert (seen["finding"], seen["errors"] > 0, kept_rules()) == ("worse", True, ["Follow rule 1."])


@pytest.mark.slow
def test_a_metric_that_is_false_in_successes_is_no_fault(monkeypatch):
    async def run_episode(self, task, agent):
        is_right = (await agent.chat([{"role": "user", "content": task.input}])).content == "right"
        return clawloop.Outcome(float(is_right), metrics={"leaked": False, "solved": is_right})

    monkeypatch.setattr("tests.world.Quiz.run_episode", run_episode)
    prompts = []
    train_in(with_reflector(adds(*RULES[:2]), prompts), budget={"max_calls": 200}, playbook=NO_EXAMPLES)
    memory = json.loads(Path("run/checkpoints/state.json").read_text())["learners"]["playbook"]
    assert {Observation(*each).faults for each in memory["observations"]} == {0, 1}
    assert "leaked" not in "".join(prompts)
