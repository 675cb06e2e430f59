"""What a run expects to spend, said before it spends anything."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from clawloop.config.llm import LLMClientConfig
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.messages import counted
from clawloop.core.task import Split
from clawloop.envs.protocol import Needs
from clawloop.learn.budget import spare_calls
from clawloop.learn.learner import Estimate
from clawloop.learn.registry import LEARNERS, learner_roles
from clawloop.learn.routing.learner import RouterLearner
from clawloop.learn.rules.reflector import REFLECTION_TOKENS, failures_per_reflection
from clawloop.learn.rules.schedule import LARGEST_STEP
from clawloop.llm.default_budget import default_budget_notice
from clawloop.llm.prices import usd_for
from clawloop.llm.sizing import TEMPLATE_TOKENS

FAILING_SHARE = 0.5
"""Of the train tasks, those that the agent is assumed to fail."""
SLACK = 1.25
"""For the top of the range: retries, and the episodes that prune a playbook."""
PLANNED_SLACK = 5
"""Beside a budget, a playbook may play its tasks this many times as often as is typical."""
LONG_EPISODE_SLACK = 3
"""Where the agent decides how many calls an episode takes."""


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    needs: Needs
    sizes: dict[Split, int]
    tokens_per_call: float = 0.0
    """A floor, from the system prompt and the tasks' inputs."""
    is_guess: bool = False
    """A dry run does not build this environment, and it does not say how many tasks it has."""
    example_tokens: int = 0
    """What the nearest examples add to each call after the baseline's."""
    known_answers: int = 0
    """The train tasks that have one. A warm start plays each of the others once."""
    unlabelled: dict[Split, int] = field(default_factory=dict)
    """The rows that take the teacher's answer, in one call each."""

    @property
    def tested(self) -> int:
        """The tasks that the gain is measured on."""
        splits = self.config.splits
        return sum(self.sizes.values()) if splits.folds else self.sizes["test"] if splits.test else 0

    @property
    def judge_checks(self) -> int:
        """The calls that compare a judge with logged ratings, at most."""
        history = self.needs.history
        return min(history.judge_checks, self.tested or self.sizes["val"]) if history else 0

    @property
    def rounds(self) -> int:
        """How often learning runs: once for each fold, and once on all tasks."""
        learns = self.config.n_iterations or self.config.weights.warm_start
        return (self.config.splits.folds or 0) + 1 if learns else 0

    @property
    def estimate(self) -> Estimate:
        """The sum of the learners' own."""
        estimates = [learner.estimate(self.config, self.sizes) for learner in LEARNERS[self.config.mode]]
        if played := self._played_for_examples + self._played_for_warm_start:
            estimates.append(Estimate(episodes=played, least_episodes=played))
        return Estimate(*map(sum, zip(*estimates, strict=True)))

    @property
    def labels(self) -> int:
        return sum(self.unlabelled.values())

    @property
    def teacher_episodes(self) -> int:
        """Besides those that label: its test, and the train tasks that it is likely to be given."""
        config = self.config
        if config.routing:
            return self._teacher_test + self._train_for_teacher + self._val_for_teacher
        if not config.teacher or config.splits.folds:  # in folds, its test covers every train task
            return self._teacher_test
        reflections = config.n_iterations * self.estimate.calls_per_step
        wanted = max(
            reflections * failures_per_reflection(config.playbook),
            FAILING_SHARE * max(self._played_for_examples, self._played_for_warm_start),
        )
        return self._teacher_test + math.ceil(min(wanted, FAILING_SHARE * self._train_for_teacher))

    @property
    def teacher_calls(self) -> int:
        return self.labels + self._calls(self.teacher_episodes)

    @property
    def least_calls(self) -> int:
        """Both tests, and one step."""
        test, learning = self._calls(self.tested * self.needs.trials), self.estimate
        calls = 2 * test + self.rounds * (self._calls(learning.least_episodes) + learning.calls_per_step)
        calls += self.judge_checks + self._least_teacher_calls + self._least_routing_calls
        if not (test and self.rounds):
            return calls
        in_flight = min(test, self._calls(self.config.max_concurrency))
        return calls + spare_calls(calls + in_flight, in_flight)

    @property
    def expected_calls(self) -> int:
        return min(self._uncapped_calls, self.config.budget.max_calls or self._uncapped_calls)

    @property
    def call_range(self) -> tuple[int, int]:
        """The calls if learning finds nothing to change, and if every decision is a close call."""
        config, needs, learning = self.config, self.needs, self.estimate
        fewest = min(self.tested * needs.trials, self._calls(self.tested * needs.trials)) + self.labels
        further = learning.close_call_episodes
        if config.is_planned("n_iterations"):
            further += (PLANNED_SLACK - 1) * learning.episodes
        elif learning.calls_per_step and any(cap for _, cap in config.budget):
            further += config.n_iterations * LARGEST_STEP
        most = SLACK * (self._uncapped_calls + self._calls(self.rounds * further))
        most *= LONG_EPISODE_SLACK if needs.calls_per_episode > 1 + len(needs.roles) else 1
        return fewest, min(math.ceil(most), config.budget.max_calls or math.ceil(most))

    @property
    def calls_in_words(self) -> str:
        (fewest, most), each = self.call_range, self.needs.calls_per_episode
        return (
            f"about {self.expected_calls:,} model calls at {each:.3g} an episode, from {fewest:,} to {most:,}"
        )

    @property
    def models_in_words(self) -> str:
        """The model of each role that the run calls."""
        config, needs = self.config, self.needs
        named = [role for role in (*needs.optional_roles, "teacher") if role in config.llm_clients]
        clients = config.clients_for([*needs.roles, *learner_roles(config.mode), *named])
        roles = (
            f"{role} {client.model}" + " (the task's, since none is named)" * (role not in config.llm_clients)
            for role, client in clients.items()
        )
        return f"Models: {', '.join(roles)}."

    def check_budget(self) -> None:
        config, by_teacher = self.config, self._least_teacher_calls
        with_examples = self.least_calls - self._calls(self.tested * self.needs.trials) - by_teacher
        tokens = math.ceil(self.least_calls * self.tokens_per_call + with_examples * self.example_tokens)
        teacher_tokens = by_teacher * self.tokens_per_call
        shares = [(config.llm_clients["task"], tokens - teacher_tokens), (config.teacher, teacher_tokens)]
        least = {
            "max_calls": self.least_calls,
            "max_tokens": tokens,
            "max_usd": sum(count * (usd_for(client, 1, 0) or 0.0) for client, count in shares if client),
        }
        parts = ["the teacher's calls"] * bool(by_teacher) + ["both tests"] * bool(self.tested)
        parts += ["one step of learning"] * bool(self.rounds) + ["a router"] * bool(config.routing)
        work = " and ".join(parts) + (" in each fold" if self.rounds > 1 else "")
        problems = [
            f"budget.{name}: {cap} cannot cover {work}; the least that would do is "
            f"{need if isinstance(need, int) else math.ceil(need * 1e6) / 1e6}"
            + ("" if name == "max_calls" else " for the prompts alone")
            for name, need in least.items()
            if need and (cap := getattr(self.config.budget, name)) is not None and cap < need
        ]
        if problems and not self.is_guess:
            raise ConfigError(*problems)

    def __str__(self) -> str:
        tasks = ", ".join(f"{size:,} {split}" for split, size in self.sizes.items() if size)
        if self.is_guess:
            tasks += " tasks (a guess: only a real run counts them)"
        else:
            tasks += " tasks"
        if folds := self.config.splits.folds:
            tasks += f", each tested once in {folds} folds"
        cap = self.config.budget.max_calls
        limit = f"; never more than {cap:,}" if cap else ""
        lines = [f"Plan: {tasks}. Expect {self.calls_in_words}{limit}.", self.models_in_words]
        if teacher := self.config.teacher:
            lines.append(f"Up to about {self.teacher_calls:,} of them are the teacher's, {teacher.model}.")
        if self.labels:
            lines.append(
                f"There is no answer in {counted(self.labels, 'row')}, so the teacher labels them. "
                "If the answers are in another column, set env_config.answer_key."
            )
        if self.example_tokens:
            lines.append(f"The nearest examples add about {self.example_tokens:,} tokens to each call.")
        if self.config.is_planned("n_iterations"):
            lines.append("Learning goes on until the budget is spent, or more calls are unlikely to help.")
        return "\n".join(filter(None, [*lines, default_budget_notice(self.config, self.expected_calls)]))

    @property
    def _uncapped_calls(self) -> int:
        learning = self.estimate
        episodes = 2 * self.tested * self.needs.trials + self.rounds * learning.episodes
        calls = self._calls(episodes) + self.rounds * self.config.n_iterations * learning.calls_per_step
        return calls + self.judge_checks + self.teacher_calls + self._calls(self._routing.episodes)

    @property
    def _teacher_test(self) -> int:
        if not (self.config.teacher and self.tested):
            return 0
        labelled = self.labels if self.config.splits.folds else self.unlabelled.get("test", 0)
        return self.tested * self.needs.trials - labelled

    @property
    def _least_teacher_calls(self) -> int:
        return self.labels + self._calls(self._teacher_test)

    @property
    def _train_for_teacher(self) -> int:
        """Those that it has not played by labelling them."""
        return self.sizes["train"] - self.unlabelled.get("train", 0)

    @property
    def _val_for_teacher(self) -> int:
        return self.sizes["val"] - self.unlabelled.get("val", 0)

    @property
    def _routing(self) -> Estimate:
        return RouterLearner.estimate(self.config, self.sizes) if self.config.routing else Estimate(0, 0)

    @property
    def _least_routing_calls(self) -> int:
        """Both models'. It holds back up to half of what the tests leave, and a step must fit in the rest."""
        step = self.rounds * (self._calls(self.estimate.least_episodes) + self.estimate.calls_per_step)
        whole, least = (self._calls(2 * n) for n in (self._routing.episodes, self._routing.least_episodes))
        return min(whole, max(least, step))

    @property
    def _played_for_examples(self) -> int:
        is_taught = self.config.teacher and self.config.playbook.nearest_examples
        return self._train_for_teacher - self.known_answers if is_taught else 0

    @property
    def _played_for_warm_start(self) -> int:
        if not self.config.weights.warm_start:
            return 0
        return self._train_for_teacher if self.config.teacher else self.sizes["train"] - self.known_answers

    def _calls(self, episodes: float) -> int:
        return math.ceil(episodes * self.needs.calls_per_episode)


REPLY_TOKENS = 100
REASONING_TOKENS = 8000
"""The mean reply of a model that reasons at length."""
PLAYBOOK_SHARE = 0.25
"""Of `playbook.max_tokens`, in the mean prompt: a playbook starts empty and seldom fills its room."""
TURN_TOKENS = 1000
"""What each turn of a long conversation may add to the later prompts, with tools and their results."""
IMAGE_TOKENS = 3000


class Scenario(NamedTuple):
    calls: float
    reflections: float
    """Of those calls."""
    prompt: int
    reply: int
    cached: int = 0


def dollar_estimate(plan: Plan) -> str | None:
    """Return the plan's line on dollars, or None if a model has no known price or all are free."""
    config, needs, (fewest, most) = plan.config, plan.needs, plan.call_range
    reflections = min(plan.rounds * config.n_iterations * plan.estimate.calls_per_step, plan.expected_calls)
    own, playbook = plan.tokens_per_call + plan.example_tokens, config.playbook.max_tokens * bool(reflections)
    prompt, shortest = round(own + playbook * PLAYBOOK_SHARE), int(plan.tokens_per_call / 2)
    longest = 2 * (own + playbook) + TEMPLATE_TOKENS + TURN_TOKENS * (needs.calls_per_episode - 1)
    longest = round(longest + IMAGE_TOKENS * needs.images * needs.calls_per_episode)
    scenarios = (
        Scenario(fewest, 0, shortest, 1, cached=shortest),
        Scenario(plan.expected_calls, reflections, prompt, REPLY_TOKENS),
        Scenario(most, reflections * most / (plan.expected_calls or 1), longest, REASONING_TOKENS),
    )
    low, likely, high = (_usd(plan, scenario) for scenario in scenarios)
    if low is None or not likely or high is None:
        return None
    cap = config.budget.max_usd
    least, typical, top = (_in_words(min(usd, cap or usd)) for usd in (low, likely, high))
    return (
        f"The calls cost from {least} to {top}: about {typical}, if a call has {prompt:,} tokens in and "
        f"{REPLY_TOKENS} out. The top is for {longest:,} in, and reasoning of {REASONING_TOKENS:,} out."
    ) + (f" budget.max_usd stops it at ${cap:,g}." if cap else "")


def _usd(plan: Plan, scenario: Scenario) -> float | None:
    """An episode's calls are shared evenly among the roles that take part in it."""
    config, prompt = plan.config, scenario.prompt
    players = config.clients_for(plan.needs.roles)
    share = max(0, scenario.calls - scenario.reflections - plan.labels) / len(players)
    calls = dict.fromkeys(players, share)
    if config.teacher:
        part = (plan.teacher_calls - plan.labels) / (plan.expected_calls or 1)
        taught = min(share, scenario.calls * part / len(players))
        calls |= {"task": share - taught, "teacher": taught + plan.labels}
        players["teacher"] = config.teacher
    parts = [
        (calls[role], usd_for(client, prompt, _at_most(scenario.reply, client), scenario.cached))
        for role, client in players.items()
    ]
    if scenario.reflections:
        reflector = config.clients_for(["reflector"])["reflector"]
        edits = _at_most(max(scenario.reply, REFLECTION_TOKENS), reflector)
        parts.append((scenario.reflections, usd_for(reflector, config.playbook.trace_tokens + prompt, edits)))
    if any(usd is None for _, usd in parts):
        return None
    return sum(count * (usd or 0.0) for count, usd in parts)


def _at_most(tokens: int, client: LLMClientConfig) -> int:
    return min(tokens, client.max_tokens or tokens)


def _in_words(usd: float) -> str:
    return f"${usd:,.{2 if usd >= 0.1 else 4}f}"
