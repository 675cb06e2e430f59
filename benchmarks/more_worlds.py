"""Simulated worlds of other shapes: graded rewards, rules that interact, and advice that names no topic."""

import math
import re
from collections.abc import Callable
from functools import partial
from statistics import fmean

from benchmarks.overlap_worlds import MIXED, OVERLAP_SHAPES, STRONG, Overlap, OverlapWorld
from benchmarks.worlds import DRAG, SHAPES, WORDS, Shape, World, chance


class Opaque(World):
    """The advice shares no word with the cases that it is for, and comes in any order."""

    def advise(self, report: str, most: int = 6) -> list[str]:
        lines = [f"{line.partition(':')[0]}: be careful." for line in super().advise(report, most)]
        return self.luck.sample(lines, len(lines))


class Fields(World):
    """A case has three fields, each of its own kind. The reward is the share of them that are right."""

    def draw(self, count: int) -> list[dict[str, str]]:
        rows = []
        for _ in range(count):
            case, kinds = 1000 + len(self.kind_of), self.kinds_of_a_case()
            self.kind_of |= dict(enumerate(kinds, case))
            words = [word for kind in kinds for word in self.luck.sample(self.topics[kind], 2)]
            words += self.luck.sample(WORDS, 2)
            self.luck.shuffle(words)
            rows.append({"question": f"Case {case}: {' '.join(words)}", "answer": "resolved"})
        self.n_fields = len(kinds)
        return rows

    def kinds_of_a_case(self) -> list[int]:
        return self.luck.sample(range(self.shape.kinds), 3)

    def answer(self, prompt: str, question: str) -> str:
        case = int(re.findall(r"Case (\d+):", question)[-1])
        return "; ".join(World.answer(self, prompt, f"Case {case + n}:") for n in range(self.n_fields))

    def reward(self, reply: str) -> float:
        return reply.count("resolved") / self.n_fields


class Together(Fields):
    """A case has two fields and scores only if both are right, so neither of its two rules helps alone."""

    def kinds_of_a_case(self) -> list[int]:
        first = 2 * self.luck.randrange(self.shape.kinds // 2)
        return [first, first + 1]

    def reward(self, reply: str) -> float:
        return float(reply.count("resolved") == 2)

    def truth(self, prompt: str) -> float:
        odds = [self.odds(self.in_force(prompt), kind)[0] for kind in range(self.shape.kinds)]
        return fmean(map(math.prod, zip(odds[::2], odds[1::2], strict=True)))

    def share_of_gain(self, prompt: str) -> float:
        return (self.truth(prompt) - self.truth("")) / (self.shape.ceiling**2 - self.truth(""))


class Judged(World):
    """A judge's score, in tenths. Cases differ in level, and each of three virtues adds 0.1 to all."""

    def advise(self, report: str, most: int = 3) -> list[str]:
        names = [f"{self.luck.getrandbits(24):06x}" for _ in range(most)]
        for name in names:
            (effect,) = self.luck.choices(["good", "useless", "harmful"], [0.35, 0.4, 0.25])
            self.notes[name] = effect, self.luck.randrange(3), 0, []
        return [f"Note {name}: be clear." for name in names]

    def answer(self, prompt: str, question: str) -> str:
        level = 0.4 * chance(self.seed, re.findall(r"Case (\d+):", question)[-1]) - 0.2
        return f"{min(1, max(0, self.truth(prompt) + level + self.luck.gauss(0, 0.08))):.1f}"

    def reward(self, reply: str) -> float:
        return float(reply)

    def truth(self, prompt: str) -> float:
        notes = [self.notes[name][:2] for name in self.in_force(prompt)]
        virtues = {virtue for effect, virtue in notes if effect == "good"}
        return (0.4 + 0.1 * len(virtues) - 0.06 * sum(e == "harmful" for e, _ in notes)) * DRAG ** len(notes)


class OneFault(Judged):
    """Most failures have one cause, such as a wrong format, and any one good rule removes it."""

    def answer(self, prompt: str, question: str) -> str:
        case, notes = re.findall(r"Case (\d+):", question)[-1], self.in_force(prompt)
        roll = chance(self.seed, case, notes if chance(case, notes) < 0.4 else None)
        return str(int(roll < self.truth(prompt)))

    def truth(self, prompt: str) -> float:
        effects = [self.notes[name][0] for name in self.in_force(prompt)]
        return (0.9 if "good" in effects else 0.55) * 0.9 ** effects.count("harmful") * DRAG ** len(effects)


TICKETS = Shape(
    400, 40, known=26, floor=0, ceiling=1, noise="repeatable", advice={"good": 1, "useless": 1e-9}
)


class Reworded(OverlapWorld):
    """The feedback has a sentence for each fault, and sometimes one more, in new words every time."""

    def feedback(self, reply: str) -> str:
        count = reply.count("missed") + (self.luck.random() < 0.4)
        return " ".join(
            " ".join(self.luck.sample(WORDS, self.luck.randint(4, 9))) + "." for _ in range(count)
        )


class Babble(OverlapWorld):
    """The feedback has nothing to do with the faults."""

    def feedback(self, reply: str) -> str:
        return "\n".join(" ".join(self.luck.sample(WORDS, 5)) for _ in range(self.luck.randint(1, 5)))


class Ordered(World):
    """Which good rules come first and last decides how much the agent gains from them all."""

    def in_force(self, prompt: str) -> list[str]:
        return [name for name in dict.fromkeys(re.findall(r"Note (\w{6})\b", prompt)) if name in self.notes]

    def odds(self, notes: list[str], kind: int, case: int = 0) -> tuple[float, bool]:
        (odds, knows), good = (
            super().odds(notes, kind, case),
            [n for n in notes if self.notes[n][0] == "good"],
        )
        scale = 0.45 + 0.55 * chance(self.seed, good[0], good[-1]) ** 0.6 if knows and good[1:] else 1
        return odds * scale, knows

    def junk(self, prompt: str) -> tuple[int, int]:
        return 0, len(self.in_force(prompt))


def labels(count: int) -> Shape:
    """Return a shape with a rule for each of many labels, and as many useless ones."""
    advice = {"good": 0.5, "useless": 0.5}
    return Shape(15 * count, count, floor=0.05, ceiling=0.95, noise="sticky", advice=advice)


Maker = Callable[[int], World]
MAIN_WORLDS: dict[str, Maker] = {name: partial(World, shape) for name, shape in SHAPES.items()}
OVERLAP_WORLDS: dict[str, Maker] = {
    name: partial(OverlapWorld, each) for name, each in OVERLAP_SHAPES.items()
}
MORE_WORLDS: dict[str, Maker] = {
    "40 labels": partial(World, TICKETS),
    "opaque advice": partial(Opaque, Shape()),
    "graded fields": partial(Fields, Shape(kinds=8, known=2, ceiling=0.95)),
    "rules in pairs": partial(Together, Shape(kinds=8, known=2, floor=0.02, ceiling=0.97)),
    "judge's scores": partial(Judged, Shape(ceiling=0.7)),
    "one fault": partial(OneFault, Shape()),
}
AWKWARD_WORLDS: dict[str, Maker] = {
    "reworded feedback": partial(
        Reworded, Overlap(kinds=7, broad=4, applies=0.6, floor=0.2, ceiling=0.96, advice=MIXED)
    ),
    "idle feedback": partial(Babble, Overlap(kinds=7, broad=1, floor=0.15, ceiling=0.95, advice=STRONG)),
    "four at once, silent": partial(
        OverlapWorld, Overlap(kinds=4, broad=4, ceiling=0.97, names_checks=False, advice=MIXED)
    ),
    "a chain of six": partial(
        OverlapWorld, Overlap(kinds=6, broad=6, floor=0.02, ceiling=0.98, first_only=True, advice=MIXED)
    ),
    "one fault hides all": partial(
        OverlapWorld,
        Overlap(
            kinds=7, broad=1, floor=1e-4, ceiling=0.97, first_only=True, names_checks=False, advice=STRONG
        ),
    ),
    "order matters": partial(Ordered, Shape(kinds=8, floor=0.08, noise="repeatable", advice=TICKETS.advice)),
    "a weak agent": partial(
        World, Shape(kinds=8, floor=0.08, ceiling=0.5, noise="repeatable", advice=TICKETS.advice)
    ),
    "twenty tasks": partial(
        OverlapWorld, Overlap(tasks=20, kinds=5, broad=5, applies=0.6, floor=0.3, ceiling=0.95, advice=STRONG)
    ),
}
FAMILIES = {
    "single": MAIN_WORLDS,
    "overlap": OVERLAP_WORLDS,
    "harder": MORE_WORLDS,
    "awkward": AWKWARD_WORLDS,
}
