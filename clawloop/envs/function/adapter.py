"""One episode of the user's function: an address for the model, the call, and the metric."""

import asyncio
import inspect
import os
import threading
import traceback
from functools import cache
from pathlib import Path
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.concurrency import call, in_thread
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.imports import is_users
from clawloop.core.messages import shorten
from clawloop.core.task import Outcome, Task
from clawloop.envs.function.config import LLM, USE_LLM, Function, FunctionConfig
from clawloop.envs.function.rows import GivenRows
from clawloop.grading.criteria import with_output
from clawloop.llm.factory import Clients
from clawloop.proxy.episode import TIMED_OUT, Endpoint, connection_for, open_endpoint
from clawloop.traces.redaction import redactor, secrets_among

_QUOTE_CHARS = 1_000


@cache
def _users_loop() -> asyncio.AbstractEventLoop:
    """Return the loop of users' async code.

    It is not the run's, which a blocking call would keep from answering that very call. It outlives the
    run, since clients and locks stay bound to the loop that first used them.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="clawloop programs", daemon=True).start()
    return loop


async def _call(function: Function, *args: Any) -> Any:
    """Call a user's function: a plain one in a thread, and an async one on the users' loop."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await in_thread(function, *args)
    if not inspect.isawaitable(result):
        return result

    async def program() -> Any:
        return await result

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(program), _users_loop()))


class _Failure(Exception):
    """The program gave no output, by its own fault."""

    def __init__(self, what: str, ending: str) -> None:
        self.outcome = Outcome(0, f"The program {what}", {"ending": ending})


class _WatchedRow(dict[str, Any]):
    """A row that notes the cells that are read. Those that a metric reads hold the expected answer."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self.read: dict[str, Any] = {}

    def __getitem__(self, column: str) -> Any:
        self.read.setdefault(column, cell := super().__getitem__(column))
        return cell

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401


class FunctionAdapter:
    def __init__(self, program: Function, metric: Function, config: FunctionConfig, clients: Clients) -> None:
        self._program, self._metric, self._config = program, metric, config
        self._rows, self._secrets = GivenRows(config), secrets_among(os.environ)
        self._criteria = config.make_criteria(clients)
        self._given_urls: set[str] = set()

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        redact = redactor(self._secrets)
        try:
            outcome = await self._score(task, output := await self._output(task, agent))
            if self._criteria:
                outcome = await self._criteria.grade(
                    outcome, redact(with_output(agent.messages, str(output)))
                )
        except _Failure as failure:
            outcome = failure.outcome
        except EpisodeError as error:
            error.args = (redact(str(error)),)
            raise
        finally:
            agent.messages, agent.earlier_prompts = redact([agent.messages, agent.earlier_prompts])
        return Outcome(outcome.reward, redact(str(outcome.feedback or "")), outcome.metrics)

    async def _output(self, task: Task, agent: Agent) -> Any:
        async with open_endpoint(agent, self._config.max_calls, connection_for(agent)) as endpoint:
            self._given_urls.add(endpoint.url)
            llm = LLM(endpoint.url, endpoint.key, agent.client_config.model)
            ended = await endpoint.until_halt(self._run(self._rows.copy_for(task), llm, endpoint))
        if ended is None:
            raise _Failure(f"was stopped after {endpoint.calls} model calls.", "out_of_calls")
        return ended[0]

    async def _run(self, row: dict[str, Any], llm: LLM, endpoint: Endpoint) -> tuple[Any]:
        """Return the program's output. A crash or time-out is its own failure only if the model caused it."""
        clock, limit = endpoint.clock, self._config.timeout
        try:
            async with asyncio.timeout(limit) as timer:
                return (await _call(self._program, row, llm),)
        except Exception as error:
            if timer.expired():
                what, ending, remedy = f"ran for {limit:g} s", "timeout", "; raise env_config.timeout"
                was_kept_waiting = clock.seconds > limit / 2
            else:
                self._refuse_old_client(error, llm)
                what, ending, remedy = _raised(error), "crash", ""
                was_kept_waiting = clock.has_unanswered_call and bool(TIMED_OUT.search(what))
        if not endpoint.calls:
            raise EpisodeError(f"before its first model call, the program {what}{remedy}")
        if was_kept_waiting:
            raise EpisodeError(
                f"after waiting {clock.seconds:.3g} s for the model, the program {what}{remedy}"
            )
        raise _Failure(what, ending)

    def _refuse_old_client(self, error: BaseException | None, llm: LLM) -> None:
        """Stop the run if a request went to another episode's address, where another policy answers."""
        seen: set[int] = set()
        while error and id(error) not in seen:
            seen.add(id(error))
            url = str(getattr(vars(error).get("request"), "url", ""))  # as the SDKs' errors hold it
            if url.partition("/v1")[0] + "/v1" in self._given_urls - {llm.base_url}:
                raise RunFailed(f"the program kept the client of an earlier episode; {USE_LLM}")
            error = error.__cause__ or error.__context__

    async def _score(self, task: Task, output: Any) -> Outcome:
        row = _WatchedRow(self._rows.copy_for(task))
        try:
            result = await _call(self._metric, row, output)
        except Exception as error:
            raise EpisodeError(f"the metric {_raised(error)}; have it score every output") from None
        try:
            outcome = result if isinstance(result, Outcome) else Outcome(result)
        except (TypeError, ValueError):
            problem = f"the metric returned {shorten(repr(result), 60)}"
            raise EpisodeError(f"{problem}; return a finite number, or Outcome(number, feedback)") from None
        if outcome.feedback:
            return outcome
        feedback = f"The program returned {shorten(repr(output), _QUOTE_CHARS)}."
        if row.read:
            feedback += f" It was scored against {shorten(repr(row.read), _QUOTE_CHARS)}."
        return Outcome(outcome.reward, feedback, outcome.metrics)


def _raised(error: Exception) -> str:
    """Describe an exception, with the last line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if is_users(Path(each.filename))]
    where = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
    return f"raised {type(error).__name__}({shorten(str(error), _QUOTE_CHARS)}){where}"
