"""`env_config.criteria`: named points that a judge scores in one call, beside the checks in code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pydantic import Field, field_validator

from clawloop.config.constraints import COSTS
from clawloop.config.fields import Section, Text
from clawloop.core.errors import EpisodeError
from clawloop.core.escapes import fix_backslashes
from clawloop.core.messages import SYSTEM_ROLES, Message, json_values, shorten, text_of
from clawloop.core.task import Outcome
from clawloop.data.rows import fold_name
from clawloop.grading import metrics
from clawloop.grading.judge import MATERIAL, as_score, ask_judge, read_verdict, reason_in
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients

CHECKS = "checks"
"""The metric that holds the reward of the grader or the metric, before the criteria."""
_TAKEN = {CHECKS, "ending", "score", *COSTS, *(v for k, v in vars(metrics).items() if k.isupper())}

_INSTRUCTIONS = """You grade the assistant in a conversation, on each of these criteria separately:

{criteria}

{material}

Score a criterion 1 if it is met or does not apply, 0 if it is not met, and in between if it is met in part. \
Reply with one JSON object and nothing else, which has every criterion by its name:
{{"<name>": {{"reason": "<what was right or wrong, in a sentence>", "score": <a number from 0 to 1>}}, …}}"""


class CriteriaConfig(Section):
    criteria: dict[Text, Text] = Field(default_factory=dict, exclude_if=lambda criteria: not criteria)
    """Named points for llm_clients.judge to score, like {polite: It is polite}. Each becomes a metric."""

    @field_validator("criteria")
    @classmethod
    def _has_own_names(cls, criteria: dict[str, str]) -> dict[str, str]:
        taken = set(map(fold_name, _TAKEN))
        for name in criteria:
            if fold_name(name) in taken:
                raise ValueError(f"{name!r} is also the name of another metric; rename it")
            taken.add(fold_name(name))
        return criteria

    def make_criteria(self, clients: Clients) -> "Criteria | None":
        return Criteria(self.criteria, clients["judge"]) if self.criteria else None


@dataclass(frozen=True)
class Criteria:
    points: Mapping[str, str]
    client: LLMClient

    async def grade(
        self, checked: Outcome | None, conversation: Sequence[Message], reference: str | None = None
    ) -> Outcome:
        """Return the outcome of the checks, if there are any, scaled by the criteria's mean score.

        So a wrong answer earns nothing for its manners, and full marks take every criterion.
        """
        listed = "\n".join(f"- {name}: {text}" for name, text in self.points.items())
        instructions = _INSTRUCTIONS.format(criteria=listed, material=MATERIAL)
        reply = await ask_judge(self.client, instructions, conversation, reference)
        if self.client.config.is_mock:
            verdicts = dict.fromkeys(self.points, read_verdict(reply.content))
        else:
            verdicts = read_verdicts(reply.content, [*self.points], reply.finish_reason == "length")
        scores = {name: verdict.reward for name, verdict in verdicts.items()}
        failures = [
            f"It fails the criterion {name} ({self.points[name]}). {verdict.feedback}".strip()
            for name, verdict in verdicts.items()
            if verdict.reward < 1
        ]
        met = fmean(scores.values())
        if checked is None:
            return Outcome(met, " ".join(failures), scores)
        reward = checked.reward * (met if checked.reward > 0 else 2 - met)  # a failure never raises it
        feedback = " ".join(filter(None, [checked.feedback, *failures]))
        return Outcome(reward, feedback, checked.metrics | {CHECKS: checked.reward} | scores)


def with_output(transcript: Sequence[Message], output: str) -> list[Message]:
    """Return what a judge is shown of a program: its calls without their prompts, and then its output."""
    turns = [message for message in transcript if message.get("role") not in SYSTEM_ROLES]
    is_shown = turns and turns[-1].get("role") == "assistant" and text_of(turns[-1]).strip() == output.strip()
    return turns if is_shown else [*turns, {"role": "assistant", "content": output}]


def read_verdicts(text: str, names: Sequence[str], cut_off: bool = False) -> dict[str, Outcome]:
    """Read each criterion's score and reason from JSON in any wrapping. A missing score is an error."""
    found = [pair for value in json_values(fix_backslashes(text)) for pair in _named_verdicts(value)]
    verdicts = {}
    for name in names:
        own = [each for key, each in found if fold_name(key) == fold_name(name)]
        own = own or [each for key, each in found if not key and len(names) == 1]
        scores = {_score(each["score"]) for each in own}
        if len(scores) != 1 or (score := scores.pop()) is None:
            remedy = "; it was cut off, so raise llm_clients.judge.max_tokens" * cut_off
            problem = f"the judge gave no single score from 0 to 1 for {name}"
            raise EpisodeError(f"{problem}: {shorten(text, 200)!r}{remedy}")
        verdicts[name] = Outcome(score, reason_in(own[-1]))
    return verdicts


def _named_verdicts(value: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object with a score, and each bare score, under its own name or else its key."""
    if isinstance(value, list):
        for item in value:
            yield from _named_verdicts(item)
    elif isinstance(value, dict):
        fields = {key.lower(): item for key, item in value.items()}
        if "score" in fields:
            yield name or str(fields.get("name") or fields.get("criterion") or ""), fields
        if not (name and "score" in fields):
            for key, item in value.items():
                yield from _named_verdicts(item, key)
    elif name:
        yield name, {"score": value}


def _score(value: object) -> float | None:
    return float(value) if isinstance(value, bool) else as_score(value)
