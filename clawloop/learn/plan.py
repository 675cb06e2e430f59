"""What a run expects to spend, in calls and in dollars, said before it spends anything."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from clawloop.config.llm import LLMClientConfig
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.envs.protocol import Needs
from clawloop.learn.budget import spare_calls
from clawloop.learn.learner import Estimate, Extras, Workload
from clawloop.learn.registry import learners_of, training_roles
from clawloop.learn.rules.reflector import REFLECTION_TOKENS
from clawloop.learn.rules.schedule import LARGEST_STEP
from clawloop.llm.default_budget import default_budget_notice
from clawloop.llm.prices import usd_for
from clawloop.llm.sizing import TEMPLATE_TOKENS

SLACK = 1.25
"""The factor for the top of the range, which covers retries and the episodes that prune a playbook."""
PLANNED_SLACK = 5
"""How many times the typical number of episodes a playbook may run when it plans for a budget."""
LONG_EPISODE_SLACK = 3
"""The further factor where the agent decides how many calls an episode takes."""

REPLY_TOKENS = 100
REASONING_TOKENS = 8000
"""The mean reply of a model that reasons at length."""
PLAYBOOK_SHARE = 0.25
"""The share of `playbook.max_tokens` in the mean prompt: a playbook starts empty and seldom fills it."""
TURN_TOKENS = 1000
"""The tokens that each turn of a long conversation may add to later prompts, with tool results."""
IMAGE_TOKENS = 3000


@dataclass(frozen=True)
class Plan:
    """The sum of the tests' calls and of each learner's own estimate."""

    workload: Workload
    tokens_per_call: float = 0.0
    """A floor, from the system prompt and the tasks' inputs."""
    is_guess: bool = False
    """Whether the sizes are guessed: a dry run does not build this environment, which does not give them."""

    @property
    def config(self) -> TrainConfig:
        return self.workload.config

    @property
    def needs(self) -> Needs:
        return self.workload.needs

    @cached_property
    def estimate(self) -> Estimate:
        return Estimate.total([learner.estimate(self.workload) for learner in learners_of(self.config)])

    @cached_property
    def extras(self) -> list[Extras]:
        return [learner.extras(self.workload, self.estimate) for learner in learners_of(self.config)]

    @property
    def rounds(self) -> int:
        return self.workload.rounds(self.estimate)

    @property
    def added_tokens(self) -> int:
        """The tokens that learners add to each call after the baseline's, besides a playbook."""
        return sum(each.prompt_tokens for each in self.extras)

    @property
    def fixed_calls(self) -> int:
        return sum(each.fixed_calls for each in self.extras)

    @property
    def judge_checks(self) -> int:
        """The most calls that compare a judge with logged ratings."""
        history, workload = self.needs.history, self.workload
        return min(history.judge_checks, workload.tested or workload.sizes["val"]) if history else 0

    @property
    def least_calls(self) -> int:
        """The calls of both tests and one step."""
        to_calls, learning = self.workload.calls, self.estimate
        test = to_calls(self._test_episodes)
        calls = 2 * test + self.rounds * (to_calls(learning.least_episodes) + learning.calls_per_step)
        calls += self.judge_checks + sum(each.least_calls for each in self.extras)
        if not (test and self.rounds):
            return calls
        in_flight = min(test, to_calls(self.config.max_concurrency))
        return calls + spare_calls(calls + in_flight, in_flight)

    @property
    def expected_calls(self) -> int:
        return min(self._uncapped_calls, self.config.budget.max_calls or self._uncapped_calls)

    @property
    def call_range(self) -> tuple[int, int]:
        """The calls if learning finds nothing to change, and if every decision is a close call."""
        config, needs, learning = self.config, self.needs, self.estimate
        fewest = min(self._test_episodes, self.workload.calls(self._test_episodes)) + self.fixed_calls
        further = learning.close_call_episodes
        if config.is_planned("n_iterations"):
            further += (PLANNED_SLACK - 1) * learning.episodes
        elif learning.calls_per_step and any(cap for _, cap in config.budget):
            further += config.n_iterations * LARGEST_STEP
        most = SLACK * (self._uncapped_calls + self.workload.calls(self.rounds * further))
        most += sum(each.close_calls for each in self.extras)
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
        """The line that names the model of each role that the run calls."""
        config = self.config
        roles = (
            f"{role} {client.model}" + " (the task's, since none is named)" * (role not in config.llm_clients)
            for role, client in config.clients_for(training_roles(config, self.needs)).items()
        )
        return f"Models: {', '.join(roles)}."

    def correction(self, calls_per_episode: float) -> str | None:
        """Return a new estimate in words, if episodes take far more calls than the environment declared."""
        if calls_per_episode < 2 * self.needs.calls_per_episode:
            return None
        workload = replace(self.workload, needs=replace(self.needs, calls_per_episode=calls_per_episode))
        return f"Episodes are longer than planned. Expect {replace(self, workload=workload).calls_in_words}."

    def check_budget(self) -> None:
        """Raise `ConfigError` if a cap cannot cover the least that a run takes."""
        clients, paid = self.config.llm_clients, [each for each in self.extras if each.least_calls]
        others = [each for each in paid if each.role != "task"]
        by_others = sum(each.least_calls for each in others)
        grown = self.least_calls - self.workload.calls(self._test_episodes) - by_others
        tokens = math.ceil(self.least_calls * self.tokens_per_call + grown * self.added_tokens)
        shares = [(clients["task"], tokens - by_others * self.tokens_per_call)]
        shares += [(clients[each.role], each.least_calls * self.tokens_per_call) for each in others]
        least = {
            "max_calls": self.least_calls,
            "max_tokens": tokens,
            "max_usd": sum(count * (usd_for(client, 1, 0) or 0.0) for client, count in shares),
        }
        parts = [each.name for each in others] + ["both tests"] * bool(self.workload.tested)
        parts += ["one step of learning"] * bool(self.rounds) + [e.name for e in paid if e.role == "task"]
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
        tasks = ", ".join(f"{size:,} {split}" for split, size in self.workload.sizes.items() if size)
        if self.is_guess:
            tasks += " tasks (a guess: only a real run counts them)"
        else:
            tasks += " tasks"
        if folds := self.config.splits.folds:
            tasks += f", each tested once in {folds} folds"
        cap = self.config.budget.max_calls
        limit = f"; never more than {cap:,}" if cap else ""
        lines = [f"Plan: {tasks}. Expect {self.calls_in_words}{limit}.", self.models_in_words]
        lines += dict.fromkeys(line for each in self.extras for line in each.lines)
        if self.config.is_planned("n_iterations"):
            lines.append("Learning goes on until the budget is spent, or more calls are unlikely to help.")
        return "\n".join(filter(None, [*lines, default_budget_notice(self.config, self.expected_calls)]))

    @property
    def _test_episodes(self) -> int:
        return self.workload.tested * self.needs.trials

    @property
    def _uncapped_calls(self) -> int:
        learning = self.estimate
        calls = self.workload.calls(2 * self._test_episodes + self.rounds * learning.episodes)
        calls += self.rounds * self.config.n_iterations * learning.calls_per_step
        return calls + self.judge_checks + sum(each.calls for each in self.extras)


class Scenario(NamedTuple):
    calls: float
    reflections: float
    """The reflector's part of those calls."""
    prompt: int
    reply: int
    cached: int = 0


def dollar_estimate(plan: Plan) -> str | None:
    """Return the plan's line on dollars, or None if a model has no known price or all are free."""
    config, needs, (fewest, most) = plan.config, plan.needs, plan.call_range
    reflections = min(plan.rounds * config.n_iterations * plan.estimate.calls_per_step, plan.expected_calls)
    own, playbook = plan.tokens_per_call + plan.added_tokens, config.playbook.max_tokens * bool(reflections)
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
    """Return the scenario's dollars, with an episode's calls shared evenly among the roles in it."""
    config, prompt = plan.config, scenario.prompt
    clients = config.clients_for(plan.needs.roles)
    clients.pop("embedder", None)  # it has no part in an episode, and costs little
    roles = len(clients)
    calls = dict.fromkeys(clients, max(0, scenario.calls - scenario.reflections - plan.fixed_calls) / roles)
    for extras in plan.extras:
        if extras.role != "task":  # its model takes the agent's place in some episodes
            part = (extras.calls - extras.fixed_calls) / (plan.expected_calls or 1)
            taken = min(calls["task"], scenario.calls * part / roles)
            calls |= {"task": calls["task"] - taken, extras.role: taken + extras.fixed_calls}
            clients[extras.role] = config.llm_clients[extras.role]
    parts = [
        (calls[role], usd_for(client, prompt, _at_most(scenario.reply, client), scenario.cached))
        for role, client in clients.items()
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
