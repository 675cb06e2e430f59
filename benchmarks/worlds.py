"""Simulated worlds in which the true score of any prompt is known, whatever the learner.

An agent answers cases of several kinds. Advice is a line that holds `Note <id>`; the world knows what each
note really does. The reflector writes one note for each kind of failure that it is shown.
"""

import hashlib
import random
import re
from dataclasses import dataclass, field

WORDS = [
    a + b
    for a in ["bal", "cor", "dun", "fel", "gim", "hol", "jas", "kel", "lom", "mir", "nod", "pel"]
    for b in ["ava", "eth", "ix", "ora", "und", "yle"]
]


@dataclass(frozen=True)
class Shape:
    tasks: int = 180
    kinds: int = 6
    skew: float = 0.0  # kind k is 1 / (k + 1) ** skew as common
    known: int = 0  # the agent already handles this many kinds, the most common first
    floor: float = 0.1  # chance of success on a kind that it does not know
    ceiling: float = 0.9
    noise: str = "fresh"  # fresh; or repeatable (temperature 0); or sticky (a task mostly keeps its luck)
    advice: dict[str, float] = field(
        default_factory=lambda: {
            "good": 0.6,
            "useless": 0.15,
            "harmful": 0.15,
            "narrow": 0.05,
            "greedy": 0.05,
        }
    )
    """good fixes a kind; harmful costs a tenth; narrow fixes one case; greedy fixes a kind, breaks two."""


SHAPES = {
    "six rules": Shape(),
    "thirty tasks": Shape(tasks=30, kinds=4, known=1, noise="sticky"),
    "long tail": Shape(tasks=400, kinds=30, skew=1.0, known=2, noise="sticky"),
    "nearly there": Shape(kinds=12, known=9, ceiling=0.95),
    "temperature 0": Shape(noise="repeatable", known=1, ceiling=0.85),
    "poor reflector": Shape(
        known=2, advice={"good": 0.2, "useless": 0.25, "harmful": 0.2, "narrow": 0.15, "greedy": 0.2}
    ),
    "nothing helps": Shape(floor=0.5, advice={"useless": 0.5, "harmful": 0.3, "narrow": 0.2}),
}
DRAG = 0.998  # every line in the prompt distracts a little


def chance(*parts: object) -> float:
    return int(hashlib.sha256(repr(parts).encode()).hexdigest()[:8], 16) / 2**32


class World:
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape, self.seed, self.luck = shape, seed, random.Random(seed)
        weights = [1 / (kind + 1) ** shape.skew for kind in range(shape.kinds)]
        self.shares = [weight / sum(weights) for weight in weights]
        self.topics = [self.luck.sample(WORDS, 4) for _ in weights]
        self.kind_of: dict[int, int] = {}
        self.notes: dict[str, tuple[str, int, int, list[int]]] = {}
        self.rows = self.draw(shape.tasks)

    def draw(self, count: int) -> list[dict[str, str]]:
        """Cases of one kind share some words, as real ones do, and no word gives the kind away."""
        rows = []
        for _ in range(count):
            case, (kind,) = 1000 + len(self.kind_of), self.luck.choices(range(self.shape.kinds), self.shares)
            self.kind_of[case] = kind
            words = self.luck.sample(self.topics[kind], 2) + self.luck.sample(WORDS, 4)
            self.luck.shuffle(words)
            rows.append({"question": f"Case {case}: {' '.join(words)}", "answer": "resolved"})
        return rows

    def in_force(self, prompt: str) -> list[str]:
        return sorted(set(re.findall(r"Note (\w{6})\b", prompt)) & self.notes.keys())

    def odds(self, notes: list[str], kind: int, case: int = 0) -> tuple[float, bool]:
        """(chance of success, whether the agent knows how)."""
        knows, factor = kind < self.shape.known, DRAG ** len(notes)
        for effect, own_kind, own_case, broken in map(self.notes.__getitem__, notes):
            knows |= (
                own_kind == kind if effect in ("good", "greedy") else effect == "narrow" and own_case == case
            )
            factor *= 0.9 if effect == "harmful" else 0.3 if effect == "greedy" and kind in broken else 1
        return factor * (self.shape.ceiling if knows else self.shape.floor), knows

    def answer(self, prompt: str, question: str) -> str:
        notes, case = self.in_force(prompt), int(re.findall(r"Case (\d+):", question)[-1])
        odds, knows = self.odds(notes, self.kind_of[case], case)
        roll = self.luck.random() if self.shape.noise == "fresh" else chance(self.seed, case, notes)
        if self.shape.noise == "sticky" and chance(self.seed, notes, case) < 0.8:
            roll = chance(self.seed, case)
        return "resolved" if roll < odds else f"{'slipped on' if knows else 'lost in'} case {case}"

    def advise(self, report: str, most: int = 6) -> list[str]:
        """A slip has no cause, so half the time it gets no note, and otherwise none that fixes a kind."""
        shown: dict[int, tuple[str, int]] = {}
        for how, case in sorted(
            re.findall(r"(lost in|slipped on) case (\d+)", report), key=lambda each: each[0]
        ):
            shown.setdefault(self.kind_of[int(case)], (how, int(case)))
        lines = []
        for kind, (how, case) in shown.items():
            if len(lines) == most or (how == "slipped on" and self.luck.random() < 0.5):
                continue
            advice = {
                k: v for k, v in self.shape.advice.items() if how == "lost in" or k not in ("good", "greedy")
            }
            (effect,), name = (
                self.luck.choices(list(advice), list(advice.values())),
                f"{self.luck.getrandbits(24):06x}",
            )
            self.notes[name] = (
                effect,
                kind,
                case,
                self.luck.sample([k for k in range(self.shape.kinds) if k != kind], 2),
            )
            lines.append(
                f"Note {name}: take care with {' and '.join(self.luck.sample(self.topics[kind], 2))}."
            )
        return lines

    def reward(self, reply: str) -> float:
        return float(reply == "resolved")

    def feedback(self, reply: str) -> str:
        return ""

    def truth(self, prompt: str) -> float:
        """The expected score on new cases."""
        notes = self.in_force(prompt)
        return sum(share * self.odds(notes, kind)[0] for kind, share in enumerate(self.shares))

    def share_of_gain(self, prompt: str) -> float:
        """0 for the starting prompt, 1 for every kind at the ceiling."""
        return (self.truth(prompt) - self.truth("")) / (self.shape.ceiling - self.truth(""))

    def junk(self, prompt: str) -> tuple[int, int]:
        """(lines that lower the true score by more than their length does, all lines)."""
        notes = self.in_force(prompt)

        def without(note):
            return self.truth(" ".join(f"Note {n}" for n in notes if n != note))

        return sum(without(note) > self.truth(prompt) + 0.01 for note in notes), len(notes)
