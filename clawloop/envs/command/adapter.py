"""One episode of an outside program: a workspace, an address for the model, and the checks."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from clawloop.agent.agent import Agent
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.messages import Message, shorten
from clawloop.core.processes import Finished, unproxied, which
from clawloop.core.task import Outcome, Task
from clawloop.data.own_files import in_workspace
from clawloop.data.rows import as_text
from clawloop.envs.command.config import INSTRUCTION, READ_BASE_URL, CommandConfig, ProgramConfig
from clawloop.envs.command.tasks import as_graded
from clawloop.envs.command.workspace import Bubblewrap, Workspace, open_workspace
from clawloop.grading.base import messages_of
from clawloop.grading.criteria import with_output
from clawloop.grading.judge import can_grade
from clawloop.llm.factory import Clients
from clawloop.proxy.episode import MODEL, TIMED_OUT, Endpoint, ModelClock, connection_for, open_endpoint
from clawloop.traces.redaction import redact, secrets_among

_CANNOT_START = (126, 127)
_NOT_INSTALLED = re.compile(
    r"^(ModuleNotFoundError|ImportError|bwrap):|: can't open file "
    r"|Cannot find (module|package) |No module named ",
    re.MULTILINE,
)


def could_not_start(finished: Finished) -> bool:
    """Whether a program that ended before its first model call is missing, or lacks a package."""
    return finished.returncode in _CANNOT_START or bool(_NOT_INSTALLED.search(finished.stderr))


def was_kept_waiting(finished: Finished, clock: ModelClock, limit: float) -> bool:
    """Whether the model's slowness ended a program: by our time limit, or by its own on one call."""
    if finished.returncode is None:
        return clock.seconds > limit / 2
    return clock.has_unanswered_call and bool(TIMED_OUT.search(finished.stderr + finished.stdout))


_OUTPUT_CHARS = 1_000
_NO_CALL = "never called the model"


def find_program(name: str, key: str) -> str:
    if (path := which(name)) is None:
        raise ConfigError(
            f"env_config.{key}: {name} is not a program that can be run; check its path and mode"
        )
    return path


class ProgramAdapter(ABC):
    always_calls_model = False
    """Whether the program always calls the model, so that no call means it failed to start."""

    def __init__(
        self,
        config: ProgramConfig,
        clients: Clients,
        bubblewrap: Bubblewrap | None = None,
        files: Sequence[str] = (),
    ) -> None:
        """Each workspace starts with a copy of `files`, which are those of `playbook.files`."""
        if isinstance(config.sandbox, list):
            find_program(config.sandbox[0], "sandbox")
        if unset := [name for name in config.pass_env if name not in os.environ]:
            raise ConfigError(
                f"env_config.pass_env: {unset[0]} is not set; export it, or take it off the list"
            )
        self.max_concurrency = config.max_concurrency
        self._config, self._bubblewrap = config, bubblewrap
        self._own_files = in_workspace(files)
        self._grader, self._criteria = config.make_grader(clients), config.make_criteria(clients)
        self._secrets = secrets_among({name: os.environ[name] for name in config.pass_env})

    @abstractmethod
    async def run(self, instruction: str, workspace: Workspace, endpoint: Endpoint) -> Finished:
        """Run the program on a task. `stdout` is its answer."""

    def transcript(self, messages: list[Message]) -> list[Message]:
        """Return the messages to record and learn from, out of those that the program sent."""
        return messages

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        async with open_workspace(self._config, self._bubblewrap) as workspace:
            await in_thread(workspace.add, self._own_files | task.input["files"])
            try:
                async with open_endpoint(agent, self._config.max_calls, connection_for(agent)) as endpoint:
                    finished = await endpoint.until_halt(
                        self.run(task.input["instruction"], workspace, endpoint)
                    )
                    if finished and finished.returncode != 0:
                        return self._own_failure(finished, endpoint)
            finally:
                agent.messages = redact(self.transcript(agent.messages), self._secrets)
                agent.earlier_prompts = redact(self.transcript(agent.earlier_prompts), self._secrets)
            answer = finished.stdout.strip() if finished else ""
            outcomes = await self._check(task, workspace, answer, agent.finish_reason == "length")
        first, *checks = outcomes or [Outcome(1)]  # only a grader, the first, has a scale of its own
        reward = first.reward if all(check.reward for check in checks) else min(0, first.reward)
        notes = [outcome.feedback for outcome in outcomes]
        if not agent.messages:
            if self.always_calls_model:
                raise EpisodeError(f"the program {_NO_CALL}; {READ_BASE_URL}")
            notes.insert(0, f"The program {_NO_CALL}.")
        if finished is None:
            notes.insert(0, f"The agent was stopped after {endpoint.calls} model calls.")
        metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.items()}
        outcome = Outcome(reward, " ".join(filter(None, notes)), metrics)
        if self._criteria:
            graded = as_graded(task)
            shown = with_output(agent.messages or messages_of(graded), redact(answer, self._secrets))
            outcome = await self._criteria.grade(outcome if outcomes else None, shown, as_text(graded.answer))
        return replace(outcome, feedback=redact(outcome.feedback, self._secrets))

    def _own_failure(self, finished: Finished, endpoint: Endpoint) -> Outcome:
        """Score a crash or a time-out as 0. Raises if the program could not start, or waited for its model.

        If its last model call failed, the engine makes the episode an error.
        """
        clock, limit = endpoint.clock, self._config.timeout
        if finished.returncode is None:
            what, remedy = f"ran for {limit:g} s", "; raise env_config.timeout"
        else:
            what, remedy = f"exited with {finished.returncode}: {self._output(finished)}", ""
        if not endpoint.calls and (self.always_calls_model or could_not_start(finished)):
            raise EpisodeError(f"before its first model call, the program {what}{remedy}")
        if was_kept_waiting(finished, clock, limit):
            raise EpisodeError(
                f"after waiting {clock.seconds:.3g} s for the model, the program {what}{remedy}"
            )
        return Outcome(0, f"The program {what}", {"ending": "crash" if finished.returncode else "timeout"})

    async def _check(self, task: Task, workspace: Workspace, answer: str, cut_off: bool) -> list[Outcome]:
        checks, outcomes = task.answer, []
        if checks["grades_reply"] and can_grade(self._grader, as_graded(task)):
            outcomes.append(await self._grader.grade(as_graded(task), answer, cut_off))
        for name, expected in checks["files"].items():
            mismatch = await in_thread(workspace.check_file, name, expected)
            outcomes.append(Outcome(mismatch is None, mismatch or ""))
        if checks["check"]:
            outcomes.append(await self._run_check(checks["check"], workspace, answer))
        return outcomes

    async def _run_check(self, command: str, workspace: Workspace, answer: str) -> Outcome:
        """Run a task's check. It runs what the agent wrote, so a check that hangs is the agent's failure."""
        workspace.folder.mkdir(exist_ok=True)  # the agent may have deleted it
        finished = await workspace.run(["/bin/sh", "-c", command], answer, check=command)
        if finished.returncode == 0:
            return Outcome(1)
        how = "did not end in time" if finished.returncode is None else "failed"
        return Outcome(0, f"The check `{shorten(command, 300)}` {how}. {self._output(finished)}".strip())

    def _output(self, finished: Finished) -> str:
        streams = redact([finished.stdout.strip(), finished.stderr.strip()], self._secrets)
        return "\n".join(text[-_OUTPUT_CHARS:] for text in streams if text)


class CommandAdapter(ProgramAdapter):
    def __init__(self, config: CommandConfig, clients: Clients, files: Sequence[str] = ()) -> None:
        self._words = [find_program(config.command[0], "command"), *config.command[1:]]
        is_confined = config.sandbox == "bubblewrap"
        bubblewrap = (
            Bubblewrap(self._words[:1], config.entry_files(), config.answer_paths) if is_confined else None
        )
        super().__init__(config, clients, bubblewrap, files)

    async def run(self, instruction: str, workspace: Workspace, endpoint: Endpoint) -> Finished:
        env = {
            "OPENAI_BASE_URL": endpoint.url,
            "OPENAI_API_BASE": endpoint.url,
            "OPENAI_API_KEY": endpoint.key,
            "OPENAI_MODEL": MODEL,
            "ANTHROPIC_BASE_URL": endpoint.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": endpoint.key,
            "ANTHROPIC_MODEL": MODEL,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would send each task to OpenAI, with this key
            **unproxied(workspace.env, "127.0.0.1"),
        }
        argv = [instruction if word == INSTRUCTION else word for word in self._words]
        return await workspace.run(argv, "" if INSTRUCTION in self._words else instruction, env)
