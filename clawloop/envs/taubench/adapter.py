"""Running a tau-bench episode with our agent, user and judge in tau2's orchestrator and evaluator."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

from tau2.data_model.message import AssistantMessage, MultiToolMessage, ToolCall, UserMessage
from tau2.evaluator import evaluator_nl_assertions
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator

from clawloop.agent.agent import Agent
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.escapes import fix_backslashes
from clawloop.core.messages import Message, Tool, json_values, shorten
from clawloop.core.task import FULL_REWARD, Outcome, Task
from clawloop.envs.taubench.config import TauBenchConfig
from clawloop.envs.taubench.domain import Domain, Scenario
from clawloop.envs.taubench.feedback import exchanges_in, explain
from clawloop.grading.judge import missing_judge
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients
from clawloop.llm.protocol import Reply

Verdict = dict[str, Any]
Judge = Callable[[list[Message], Sequence[str]], list[Verdict]]
"""A function from tau2's prompt and its assertions to a verdict on each."""

_case: ContextVar[tuple[Judge, Sequence[str]] | None] = ContextVar("case", default=None)
_stock_generate = evaluator_nl_assertions.generate


def _generate(model: str, messages: list[Any], **options: Any) -> Any:
    if (case := _case.get()) is None:  # someone else in this process uses tau2
        return _stock_generate(model=model, messages=messages, **options)
    judge, assertions = case
    verdicts = judge([{"role": message.role, "content": message.content} for message in messages], assertions)
    return AssistantMessage(role="assistant", content=json.dumps({"results": verdicts}))


evaluator_nl_assertions.generate = _generate  # the evaluator takes no client


@contextmanager
def judged_by(judge: Judge, assertions: Sequence[str]) -> Iterator[None]:
    token = _case.set((judge, assertions))
    try:
        yield
    finally:
        _case.reset(token)


def ask_model(client: LLMClient, prompt: list[Message], assertions: Sequence[str]) -> list[Verdict]:
    """Return the judge's verdict on each assertion. Raises if one is missing, since tau2 would pass it."""
    reply = client.chat_sync(prompt)
    values = json_values(fix_backslashes(reply.content))
    replies = [value for value in values if isinstance(value, dict) and "results" in value]
    results = replies[-1]["results"] if replies else None
    if isinstance(results, list) and len(results) == len(assertions):
        verdicts = list(filter(None, map(_read, results, assertions)))
        if len(verdicts) == len(assertions) and _distinct(verdicts) >= len(set(assertions)):
            return verdicts
    remedy = "; raise llm_clients.judge.max_tokens" if reply.finish_reason == "length" else ""
    raise EpisodeError(
        f"the judge did not give one verdict for each of {len(assertions)} assertions: "
        f"{shorten(reply.content, 200)!r}{remedy}"
    )


def fail_all(prompt: list[Message], assertions: Sequence[str]) -> list[Verdict]:
    return [_verdict(assertion, False, "") for assertion in assertions]


def _read(result: object, assertion: str) -> Verdict | None:
    if not isinstance(result, dict):
        return None
    if (met := str(result.get("metExpectation")).lower()) not in ("true", "false"):
        return None
    return _verdict(result.get("expectedOutcome") or assertion, met == "true", result.get("reasoning") or "")


def _verdict(assertion: object, met: bool, reasoning: object) -> Verdict:
    return {"expectedOutcome": str(assertion), "metExpectation": met, "reasoning": str(reasoning)}


def _distinct(verdicts: list[Verdict]) -> int:
    return len({verdict["expectedOutcome"] for verdict in verdicts})


Side = Literal["assistant", "user"]
Chat = Callable[[Sequence[Message], Sequence[Tool]], Reply]


class UnusableReply(Exception):
    """A model wrote something that the orchestrator would crash on."""

    def __init__(self, side: Side, problem: str) -> None:
        super().__init__(problem)
        self.side = side


class Participant:
    """The agent or the simulated user, as tau2 expects it. Its state is the chat that its model sees."""

    def __init__(self, side: Side, chat: Chat, prompt: str, tools: Sequence[Tool]) -> None:
        self._side = side
        self._chat = chat
        self._prompt = prompt
        self._tools = tools

    def get_init_state(self, message_history: Iterable[Any] | None = None) -> list[Message]:
        return [{"role": "system", "content": self._prompt}, *map(self._as_chat, message_history or [])]

    def generate_next_message(self, message: Any, state: list[Message]) -> tuple[Any, list[Message]]:
        incoming = message.tool_messages if isinstance(message, MultiToolMessage) else [message]
        state += map(self._as_chat, incoming)
        reply = self._chat(state, self._tools)
        state.append(reply.message)
        return self._as_turn(reply), state

    def is_stop(self, message: Any) -> bool:
        return False

    def set_seed(self, seed: int) -> None:
        pass

    def stop(self, message: Any = None, state: Any = None) -> None:
        pass

    def _as_chat(self, turn: Any) -> Message:
        if turn.role == "tool":
            return {"role": "tool", "tool_call_id": turn.id, "content": turn.content or ""}
        message = {"role": "assistant" if turn.role == self._side else "user", "content": turn.content or ""}
        if turn.role == self._side and turn.tool_calls:
            return message | {"tool_calls": [_as_chat_call(call) for call in turn.tool_calls]}
        return message

    def _as_turn(self, reply: Reply) -> Any:
        cut_off = ", and was cut off at max_tokens" if reply.finish_reason == "length" else ""
        if not reply.content.strip() and not reply.tool_calls:
            raise UnusableReply(self._side, f"sent an empty reply{cut_off}")
        calls = []
        for call in reply.tool_calls:
            if (arguments := call.arguments) is None:
                problem = f"called {call.name} with no JSON object as arguments{cut_off}"
                raise UnusableReply(self._side, problem)
            calls.append(ToolCall(id=call.id, name=call.name, arguments=arguments, requestor=self._side))
        kind = AssistantMessage if self._side == "assistant" else UserMessage
        return kind(role=self._side, content=reply.content or None, tool_calls=calls or None, cost=0.0)


def _as_chat_call(call: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


MAX_TOOL_ERRORS = 10
"""The failed tool calls that end a conversation, as in the official runs."""

_SCORED_ENDINGS = ("user_stop", "agent_stop", "max_steps", "too_many_errors", "agent_error")
_DO_NOTHING_STEPS = 10


class _OrderedOrchestrator(Orchestrator):  # type: ignore[misc]
    def get_trajectory(self) -> list[Any]:
        """Return the turns in their true order. tau2 sorts them by local time, which can be set back."""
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
        """Return each task's reward if the agent declines and the user leaves. Judged assertions fail."""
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
