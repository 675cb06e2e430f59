"""`grader: module:function`: the user's own `(task, reply) -> float | Outcome`, plain or async.

A function that requires a third argument is passed the judge's client, whose calls the run counts.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from clawloop.core.concurrency import call
from clawloop.core.errors import EpisodeError
from clawloop.core.imports import import_function
from clawloop.core.messages import shorten
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text
from clawloop.grading.base import Grader
from clawloop.llm.factory import Clients


class CustomGrader(Grader):
    def __init__(self, reference: str, clients: Clients) -> None:
        super().__init__(clients=clients)
        self._name, self._function = reference, import_function(reference)
        self._judge_parameter = judge_parameter(self._function)

    def right_reply(self, task: Task) -> str:
        """A list or an object may be the function's own checklist, and no reply."""
        return "" if isinstance(task.answer, list | dict) else as_text(task.answer)

    async def ascore(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        function, arguments = self._function, []
        if (parameter := self._judge_parameter) and parameter.kind is parameter.KEYWORD_ONLY:
            function = partial(function, **{parameter.name: self.clients["judge"]})
        elif parameter:
            arguments = [self.clients["judge"]]
        result = await call(function, task, reply, *arguments)
        try:
            return result if isinstance(result, Outcome) else Outcome(result)
        except (TypeError, ValueError):
            problem = f"{self._name} returned {shorten(repr(result), 60)}"
            raise EpisodeError(f"{problem}; return a finite number or an Outcome") from None


def judge_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the function's third required parameter, if it has one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return None
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return required[2] if len(required) > 2 else None
