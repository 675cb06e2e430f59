"""The `math` environment's settings and problems: generated, or read from GSM8K or MATH files."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Literal, Self, get_args

from pydantic import NonNegativeInt, model_validator

from clawloop.config.fields import InputPath, PositiveInt
from clawloop.core.digest import digest, seed_from
from clawloop.core.task import Split, Task
from clawloop.data.rows import Row, as_text
from clawloop.data.sources import FileOptions, read_tasks
from clawloop.grading.answers import boxed, without_calculator_notes

Difficulty = Literal["sums", "arithmetic", "expressions", "equations", "word_problems"]
Problem = tuple[str, int]

DISTINCT_SUMS = 48 * 48
MAX_PER_DIFFICULTY = 20_000
"""The most problems of one level. Well under what each can make, so a new one is quick to draw."""

_NAMES = ("Ada", "Bruno", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
_GOODS = ("pencils", "candles", "mugs", "notebooks", "stamps", "tiles", "batteries", "postcards")

log = logging.getLogger(__name__)


def capacity(difficulty: Difficulty) -> int:
    return DISTINCT_SUMS if difficulty == "sums" else MAX_PER_DIFFICULTY


def generate(difficulties: Sequence[Difficulty], count: int, seed: int) -> Iterator[Task]:
    """Return distinct tasks, of each difficulty in turn. A larger count only adds to the end."""
    streams = [_distinct(difficulty, seed) for difficulty in difficulties]
    return (next(stream) for stream in islice(cycle(streams), count))


def _distinct(difficulty: Difficulty, seed: int) -> Iterator[Task]:
    random = Random(seed_from("math", difficulty, seed))
    seen: set[str] = set()
    while len(seen) < capacity(difficulty):
        question, answer = random.choice(_MAKERS[difficulty])(random)
        if question not in seen:
            seen.add(question)
            # As an example, the sum written out teaches a small model more than its bare answer does.
            asked = re.fullmatch(r"What is (.+)\?", question)
            id, reply = f"{difficulty}-{digest(question)}", f"{asked[1]} = {answer}" if asked else None
            yield Task(id, question, str(answer), category=difficulty, reply=reply)


def _sum(random: Random) -> Problem:
    a, b = random.randint(2, 49), random.randint(2, 49)
    return f"What is {a} + {b}?", a + b


def _operation(random: Random) -> Problem:
    a, b, small = random.randint(100, 999), random.randint(100, 999), random.randint(3, 19)
    return random.choice(
        [
            (f"What is {a} + {b}?", a + b),
            (f"What is {a + b} - {b}?", a),
            (f"What is {a} * {small}?", a * small),
            (f"What is {a * small} / {small}?", a),
        ]
    )


def _expression(random: Random) -> Problem:
    a, b = random.randint(11, 99), random.randint(11, 99)
    c, d = random.randint(2, 12), random.randint(2, 12)
    return random.choice(
        [
            (f"What is {a} + {b} * {c} - {d}?", a + b * c - d),
            (f"What is ({a} - {b}) * {c} + {d}?", (a - b) * c + d),
            (f"What is {a} * {c} - {b} * {d}?", a * c - b * d),
            (f"What is {a} - {b * c} / {c} * {d}?", a - b * d),
        ]
    )


def _equation(random: Random) -> Problem:
    x, b = random.randint(-30, 60), random.randint(2, 99)
    a, c = random.sample(range(2, 13), 2)
    rest = (a - c) * x + b
    equation = random.choice(
        [
            f"{a}x + {b} = {a * x + b}",
            f"{a}(x - {b}) = {a * (x - b)}",
            f"{a}x + {b} = {c}x {'-' if rest < 0 else '+'} {abs(rest)}",
        ]
    )
    return f"Solve for x: {equation}", x


def _change(random: Random) -> Problem:
    name, (first, second) = random.choice(_NAMES), random.sample(_GOODS, 2)
    m, n, p, q = (random.randint(2, 14) for _ in range(4))
    cost = m * p + n * q
    paid = (cost // 50 + 1) * 50
    return (
        f"{name} buys {m} {first} at ${p} each and {n} {second} at ${q} each, and pays with ${paid}. "
        f"How many dollars of change does {name} get?",
        paid - cost,
    )


def _packing(random: Random) -> Problem:
    goods, broken = random.choice(_GOODS), random.randint(2, 19)
    crates, each, box = random.randint(3, 15), random.randint(20, 60), random.randint(4, 12)
    return (
        f"A shop receives {crates} crates of {each} {goods}. It throws away {broken} damaged {goods} and "
        f"packs the rest in boxes of {box}. How many full boxes does it pack?",
        (crates * each - broken) // box,
    )


def _comparison(random: Random) -> Problem:
    (a, b, c), goods = random.sample(_NAMES, 3), random.choice(_GOODS)
    start, times, fewer = random.randint(12, 60), random.randint(2, 6), random.randint(2, 20)
    return (
        f"{a} has {start} {goods}. {b} has {times} times as many as {a}, and {c} has {fewer} fewer than "
        f"{b}. How many {goods} do they have together?",
        start + 2 * start * times - fewer,
    )


def _savings(random: Random) -> Problem:
    name, wage, hours = random.choice(_NAMES), random.randint(9, 30), random.choice([20, 40])
    percent, weeks, spent = random.randrange(10, 55, 5), random.randint(4, 12), random.randint(11, 70)
    return (
        f"{name} earns ${wage} an hour, works {hours} hours a week and saves {percent}% of the pay. After "
        f"{weeks} weeks, {name} spends ${spent} of the savings. How many dollars of savings are left?",
        wage * hours * percent // 100 * weeks - spent,
    )


_MAKERS: dict[Difficulty, list[Callable[[Random], Problem]]] = {
    "sums": [_sum],
    "arithmetic": [_operation],
    "expressions": [_expression],
    "equations": [_equation],
    "word_problems": [_change, _packing, _comparison, _savings],
}


GENERATED_TASKS = 400


class MathConfig(FileOptions):
    """Problems from your files, or generated ones."""

    path: InputPath | None = None
    """A file or folder in the layout of GSM8K or MATH. Unset, problems are generated."""
    difficulty: Literal[Difficulty, "mixed"] = "mixed"
    """Which problems are generated, if there is no path; mixed is an equal share of each level."""
    num_tasks: PositiveInt | None = None
    """How many are generated (400 if unset), or the most that are drawn from each split's files."""
    seed: NonNegativeInt = 0
    """The seed for generating or sampling problems."""

    @model_validator(mode="after")
    def _fits_source(self) -> Self:
        if self.path is not None:
            return self
        if self.val_path or self.test_path:
            raise ValueError("val_path and test_path need a path to train on")
        if (self.num_tasks or 0) > (most := min(map(capacity, self.levels)) * len(self.levels)):
            raise ValueError(f"difficulty {self.difficulty} has {most} distinct problems; lower num_tasks")
        return self

    @property
    def levels(self) -> tuple[Difficulty, ...]:
        return get_args(Difficulty) if self.difficulty == "mixed" else (self.difficulty,)


MAX_ANSWER_CHARS = 300

_COLUMNS = ("question", "problem", "answer", "solution")


def load_tasks(config: MathConfig) -> Iterator[Task]:
    """Yield the configured problems. Reads nothing until the first is asked for."""
    if config.path is None:
        yield from generate(config.levels, config.num_tasks or GENERATED_TASKS, config.seed)
        return
    tasks = read_tasks(config.path, config, _COLUMNS, _task)
    drawn: Counter[Split | None] = Counter()
    for task in sorted(tasks, key=lambda task: digest(config.seed, task.id)):
        drawn[task.split] += 1
        if drawn[task.split] <= (config.num_tasks or len(tasks)):
            yield task


def _task(row: Row) -> Task | None:
    question = as_text(row.get("question")) or as_text(row.get("problem"))
    stated, solution = as_text(row.get("answer")), as_text(row.get("solution"))
    if not question or not (stated or solution):
        raise row.error(
            "needs a question and an answer as in GSM8K, or a problem and a solution as in MATH; "
            "for other columns, use env_type: dataset with grader: number"
        )
    text = stated or solution
    if boxes := list(boxed(text)):
        answer = boxes[-1]
    elif r"\boxed{}" in text:
        log.warning("%s: left out, since its answer's box is empty", row.where)
        return None
    else:
        answer = text.rpartition("####")[2].strip() if stated or "####" in text else ""
    if not answer or len(answer) > MAX_ANSWER_CHARS:
        raise row.error(r"has no final answer; put it in \boxed{…}, after ####, or alone under 'answer'")
    reply = without_calculator_notes(text) if text != answer else None
    return Task("", question, answer, category=as_text(row.get("level")) or None, reply=reply)
