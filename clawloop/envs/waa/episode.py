"""Running and scoring a WAA episode: screenshots in, actions out."""

import asyncio
from functools import partial
from itertools import zip_longest
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.files import decode
from clawloop.core.messages import Json, Message, shorten
from clawloop.core.task import Outcome, Task
from clawloop.envs.protocol import Built
from clawloop.envs.remote.loop import Content, StepLoop
from clawloop.envs.remote.pool import Pool, RemoteAdapter
from clawloop.envs.waa.actions import HELP, Size, read_action, statements
from clawloop.envs.waa.config import WAAConfig
from clawloop.envs.waa.desktop import Desktop, Screenshot
from clawloop.envs.waa.tasks import CloudFile, Command, Evaluator, Getter, RuleGetter, TaskFile, load_tasks
from clawloop.wire.completions import ToolCall

Value = str | bytes | None


async def score(desktop: Desktop, task: Json, evaluator: Evaluator, *, gave_up: bool) -> tuple[float, str]:
    """Return the reward and the reason for it."""
    if evaluator.is_infeasible:
        return float(gave_up), "The task cannot be done, so FAIL() is the right answer."
    if gave_up:
        return 0.0, "It answered FAIL(), but the task can be done."
    for step in evaluator.postconfig:
        await desktop.run_step(step)  # a window or a file that is missing by now is the agent's failure
    if desktop.side:
        # The side server silently skips most postconfig steps, and repeats the others on each retry.
        bare = task | {"evaluator": task["evaluator"] | {"postconfig": []}}
        return await desktop.evaluate(desktop.side, bare)
    scores, misses = [], []
    for getters in evaluator.comparisons():
        found, wanted = [await _get(desktop, getter) for getter in getters]
        if type(found) is not type(wanted):
            found, wanted = _as_text(found), _as_text(wanted)
        scores.append(float(found == wanted))
        if found != wanted:
            misses.append(f"Expected {_brief(wanted)}, and found {_brief(found)}.")
    return (max if evaluator.conj == "or" else min)(scores), " ".join(misses)


async def _get(desktop: Desktop, getter: Getter) -> Value:
    match getter:
        case RuleGetter():
            return getter.rules.expected
        case Command():
            return str((await desktop.run(getter))["output"])
        case CloudFile():
            return await desktop.download(getter.path, getter.dest)
    return await desktop.file(getter.path)


def _as_text(value: Value) -> str | None:
    """Return a value as text, decoding a file in any encoding that Notepad saves."""
    return decode(value) if isinstance(value, bytes) else value


def _brief(value: Value) -> str:
    return "no file" if value is None else shorten(repr(value[:10_000]), 300)


INSTRUCTIONS = f"""\
You use a Windows desktop to carry out a task. Each turn you see a screenshot, and end your reply with \
one action on a line of its own. You have {{max_steps}} steps.
{HELP}"""
WAIT_SECONDS = 2.0
SECONDS_PER_CHARACTER = 0.25
"""Seconds added to an action's time-out for each character, at the slowest way of typing."""

_DROPPED = {"type": "text", "text": "(An earlier screenshot.)"}


class DesktopLoop(StepLoop):
    def __init__(
        self, desktop: Desktop, settings: WAAConfig, first: Screenshot, pointer: Size | None
    ) -> None:
        super().__init__(settings.max_steps)
        self.gave_up = False
        self._desktop = desktop
        self._settings = settings
        self._latest = first
        # The screen's size comes from each screenshot. This is 1 unless the server scales them itself.
        self._zoom = pointer.width / first.original.width if pointer and pointer.width > 0 else 1.0

    async def step(self, call: ToolCall | str) -> Content:
        action = read_action(call if isinstance(call, str) else "")
        if action.name in ("done", "fail"):
            self.done, self.gave_up = True, action.name == "fail"
            return ""
        if action.name == "wait":
            await asyncio.sleep(WAIT_SECONDS)
        else:
            screen = Size(*(round(side * self._zoom) for side in self._latest.original))
            code = statements(action, screen, self._latest.size)
            await self._desktop.execute(code, SECONDS_PER_CHARACTER * len(action.arguments.get("text", "")))
            await asyncio.sleep(self._settings.settle_seconds)
        if not self.steps_left:
            return ""
        self._latest = await self._desktop.screenshot()
        return self.view("The screen now.")

    def view(self, caption: str) -> list[dict[str, Any]]:
        return [
            {"type": "text", "text": caption},
            {"type": "image_url", "image_url": {"url": self._latest.data_url}},
        ]

    def trim(self, messages: list[Message]) -> list[Message]:
        with_image = [n for n, message in enumerate(messages) if isinstance(message["content"], list)]
        old = set(with_image[: -self._settings.keep_screenshots])
        return [
            message | {"content": [message["content"][0], _DROPPED]} if n in old else message
            for n, message in enumerate(messages)
        ]


async def run(settings: WAAConfig, desktop: Desktop, task: Task, agent: Agent) -> Outcome:
    task_file = TaskFile.model_validate(task.answer)
    async with desktop.episode(task_file.config):
        await asyncio.sleep(settings.settle_seconds)
        loop = DesktopLoop(desktop, settings, await desktop.screenshot(), await desktop.pointer_range())
        await loop.run(
            agent, INSTRUCTIONS.format(max_steps=settings.max_steps), loop.view(f"Task: {task.input}")
        )
        reward, reason = await score(desktop, task.answer, task_file.evaluator, gave_up=loop.gave_up)
    return Outcome(reward, f"{reason} {loop.ending}".strip(), loop.metrics)


def connect(settings: WAAConfig) -> Built:
    downloads: dict[str, bytes] = {}
    pairs = zip_longest(settings.base_url, settings.evaluate_url or [])
    desktops = [Desktop(url, side, settings, downloads) for url, side in pairs]
    pool = Pool(desktops, slots=1, max_outage=settings.max_outage)
    return RemoteAdapter(pool, partial(run, settings)), load_tasks(settings)
