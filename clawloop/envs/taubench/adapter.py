"""An episode: tau2's orchestrator runs the conversation, and tau2's evaluator scores it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator

from clawloop.agent.agent import Agent
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.task import FULL_REWARD, Outcome, Task
from clawloop.envs.taubench.config import TauBenchConfig
from clawloop.envs.taubench.domain import Domain
from clawloop.envs.taubench.feedback import exchanges_in, explain
from clawloop.envs.taubench.judging import Judge, ask_model, fail_all, judged_by
from clawloop.envs.taubench.participants import Chat, Participant, UnusableReply
from clawloop.envs.taubench.tasks import Scenario
from clawloop.grading.judge import missing_judge
from clawloop.llm.factory import Clients
from clawloop.llm.protocol import Reply

MAX_TOOL_ERRORS = 10
"""As in the official runs."""

_SCORED_ENDINGS = ("user_stop", "agent_stop", "max_steps", "too_many_errors", "agent_error")
_DO_NOTHING_STEPS = 10


class _OrderedOrchestrator(Orchestrator):  # type: ignore[misc]
    def get_trajectory(self) -> list[Any]:
        """tau2 sorts the turns by local time, which can be set back in mid-conversation."""
        return list(self.trajectory)


class TauBenchAdapter:
    def __init__(
        self,
        domain: Domain,
        scenarios: Mapping[str, Scenario],
        settings: TauBenchConfig,
        clients: Clients,
        version: str,
    ) -> None:
        self.benchmark = f"{version}, {domain.name}"
        self.max_concurrency = settings.max_concurrency
        self._domain = domain
        self._scenarios = scenarios
        self._max_steps = settings.max_steps
        self._user = clients["user"]
        if "judge" not in clients and any(map(_assertions_in_words, scenarios.values())):
            raise ConfigError(missing_judge(clients["task"].config))
        self._judge = partial(ask_model, clients["judge"]) if "judge" in clients else fail_all

    def run_episode(self, task: Task, agent: Agent) -> Outcome:
        scenario = self._scenarios[task.id]
        try:
            simulation = self._converse(scenario, agent.chat_sync, self._user.chat_sync, self._max_steps)
        except UnusableReply as problem:
            if problem.side == "user":
                raise EpisodeError(f"the simulated user {problem}; check llm_clients.user") from None
            return Outcome(0.0, f"The agent {problem}, which scores 0.", {"ending": "agent_error"})

        ending = simulation.termination_reason.value
        given = exchanges_in(getattr(scenario.initial_state, "message_history", None) or [])
        exchanges = exchanges_in(simulation.messages)[len(given) :]
        at_fault = [call.requestor for call, result in exchanges if result.error]
        if ending == "too_many_errors" and at_fault.count("user") > at_fault.count("assistant"):
            raise EpisodeError("the simulated user made too many failed tool calls; check llm_clients.user")
        if ending not in _SCORED_ENDINGS:
            raise EpisodeError(f"tau-bench ended the conversation with {ending}")

        grade = self._grade(scenario, simulation, self._judge)
        metrics = {
            "ending": ending,
            "tool_calls": len(exchanges),
            "failed_calls": len(at_fault),
            **{part.value.lower(): reward for part, reward in (grade.reward_breakdown or {}).items()},
        }
        feedback = explain(self._domain, ending, grade, exchanges) if grade.reward < FULL_REWARD else ""
        return Outcome(grade.reward, feedback, metrics)

    def do_nothing(self, tasks: Sequence[Task]) -> list[float]:
        """The agent declines and the user hangs up. Assertions that need a judge count as failed."""
        rewards = []
        for scenario in (self._scenarios[task.id] for task in tasks):
            simulation = self._converse(scenario, _saying("Sorry."), _saying("###STOP###"), _DO_NOTHING_STEPS)
            rewards.append(self._grade(scenario, simulation, fail_all).reward)
        return rewards

    def _converse(self, scenario: Scenario, agent: Chat, user: Chat, max_steps: int) -> Any:
        domain = self._domain
        return _OrderedOrchestrator(
            domain=domain.name,
            agent=Participant("assistant", agent, domain.agent_prompt, domain.agent_tools),
            user=Participant("user", user, *domain.user_prompt_and_tools(scenario)),
            environment=domain.environment(),
            task=scenario,
            max_steps=max_steps,
            max_errors=MAX_TOOL_ERRORS,
        ).run()

    def _grade(self, scenario: Scenario, simulation: Any, judge: Judge) -> Any:
        criteria = scenario.evaluation_criteria
        needs_judge = criteria is not None and "NL_ASSERTION" in criteria.reward_basis
        with judged_by(judge, _assertions_in_words(scenario)):
            return evaluate_simulation(
                simulation=simulation,
                task=scenario,
                evaluation_type=EvaluationType.ALL_WITH_NL_ASSERTIONS if needs_judge else EvaluationType.ALL,
                solo_mode=False,
                domain=self._domain.registered_name,
            )


def _assertions_in_words(scenario: Scenario) -> list[str]:
    """Return the assertions that a judge must check for this task's reward."""
    criteria = scenario.evaluation_criteria
    return (criteria is not None and "NL_ASSERTION" in criteria.reward_basis and criteria.nl_assertions) or []


def _saying(text: str) -> Chat:
    return lambda messages, tools: Reply.from_message({"content": text})
