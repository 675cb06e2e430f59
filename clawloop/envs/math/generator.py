"""Seeded arithmetic problems with whole-number answers, from single sums to word problems."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Literal

from clawloop.core.digest import digest, seed_from
from clawloop.core.task import Task

Difficulty = Literal["sums", "arithmetic", "expressions", "equations", "word_problems"]
Problem = tuple[str, int]

DISTINCT_SUMS = 48 * 48
MAX_PER_DIFFICULTY = 20_000
"""Well under what each level but `sums` can make, so drawing a new question never takes long."""

_NAMES = ("Ada", "Bruno", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
_GOODS = ("pencils", "candles", "mugs", "notebooks", "stamps", "tiles", "batteries", "postcards")


def capacity(difficulty: Difficulty) -> int:
    return DISTINCT_SUMS if difficulty == "sums" else MAX_PER_DIFFICULTY


def generate(difficulties: Sequence[Difficulty], count: int, seed: int) -> Iterator[Task]:
    """Distinct tasks, of each difficulty in turn. A larger count only adds to the end."""
    streams = [_distinct(difficulty, seed) for difficulty in difficulties]
    return (next(stream) for stream in islice(cycle(streams), count))


def _distinct(difficulty: Difficulty, seed: int) -> Iterator[Task]:
    random = Random(seed_from("math", difficulty, seed))
    seen: set[str] = set()
    while len(seen) < capacity(difficulty):
        question, answer = random.choice(_MAKERS[difficulty])(random)
        if question not in seen:
            seen.add(question)
            yield Task(f"{difficulty}-{digest(question)}", question, str(answer), category=difficulty)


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
