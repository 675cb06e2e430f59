"""Simulated worlds in which several rules bear on one case, as on a judged answer or an agent's steps."""

import math
import re
from dataclasses import dataclass
from statistics import fmean

from benchmarks.worlds import WORDS, Shape, World, chance

STRONG = {"good": 0.8, "useless": 0.12, "harmful": 0.05, "narrow": 0.03}
MIXED = {"good": 0.5, "useless": 0.25, "harmful": 0.2, "narrow": 0.05}


@dataclass(frozen=True)
class Overlap(Shape):
    broad: int = 3  # the first kinds are demands on most cases; each case also has one of the other kinds
    applies: float = 1.0  # the share of cases that a broad demand applies to
    graded: bool = False  # the reward is the share of demands met; otherwise all must be
    first_only: bool = False  # a failure shows only the first demand that was missed
    names_checks: bool = True  # the feedback says which demands were missed; otherwise there is none
    churn: float = 0.3  # the share of outcomes that any change to the prompt draws anew


OVERLAP_SHAPES = {
    "checklist": Overlap(kinds=5, broad=5, applies=0.8, graded=True, floor=0.35, ceiling=0.95, advice=MIXED),
    "all or nothing": Overlap(kinds=3, broad=3, floor=0.15, ceiling=0.97, advice=STRONG),
    "one error at a time": Overlap(
        kinds=3, broad=3, floor=0.02, ceiling=0.97, first_only=True, advice=STRONG
    ),
    "form and substance": Overlap(kinds=8, broad=1, floor=0.2, ceiling=0.92, advice=MIXED),
    "a long procedure": Overlap(kinds=10, broad=10, applies=0.4, floor=0.6, ceiling=0.98, advice=STRONG),
    "a silent grader": Overlap(
        kinds=6, broad=6, applies=0.5, floor=0.5, ceiling=0.98, names_checks=False, advice=STRONG
    ),
    "many small gains": Overlap(kinds=12, broad=0, floor=0.5, ceiling=0.8, churn=0.5, advice=STRONG),
}


class OverlapWorld(World):
    """Each demand on a case has a case number of its own, and a reply's cause shows only to the reflector."""

    shape: Overlap

    def __init__(self, shape: Overlap, seed: int) -> None:
        self.demands: dict[int, list[int]] = {}
        self.causes: dict[str, str] = {}
        super().__init__(shape, seed)
        self.unseen = [self.draw_demands() for _ in range(400)]

    def draw_demands(self) -> list[int]:
        shape = self.shape
        kinds = [kind for kind in range(shape.broad) if self.luck.random() < shape.applies]
        kinds += [self.luck.randrange(shape.broad, shape.kinds)] if shape.kinds > shape.broad else []
        return kinds or self.draw_demands()

    def draw(self, count: int) -> list[dict[str, str]]:
        rows = []
        for _ in range(count):
            case, kinds = 1000 + len(self.kind_of), self.draw_demands()
            self.kind_of |= dict(enumerate(kinds, case))
            self.demands[case] = kinds
            own = self.luck.sample(self.topics[kinds[-1]], 2) if kinds[-1] >= self.shape.broad else []
            words = own + self.luck.sample(WORDS, 6 - len(own))
            rows.append(
                {"question": f"Case {case}: {' '.join(self.luck.sample(words, 6))}", "answer": "resolved"}
            )
        return rows

    def answer(self, prompt: str, question: str) -> str:
        notes, first = self.in_force(prompt), int(re.findall(r"Case (\d+):", question)[-1])
        missed = []
        for case, kind in enumerate(self.demands[first], first):
            odds, knows = self.odds(notes, kind, case, len(self.demands[first]))
            anew = chance(self.seed, notes, case) < self.shape.churn
            if chance(self.seed, case, notes if anew else None) >= odds:
                tag = f"{self.luck.getrandbits(32):08x}"
                self.causes[tag] = f"{'slipped on' if knows else 'lost in'} case {case}"
                missed.append(f"missed {case} [{tag}]")
        if self.shape.graded:
            return "; ".join([*missed, f"met {1 - len(missed) / len(self.demands[first]):.2f}"])
        return "; ".join(missed[:1] if self.shape.first_only else missed) or "resolved"

    def reward(self, reply: str) -> float:
        return float(reply.rpartition("met ")[2]) if self.shape.graded else super().reward(reply)

    def feedback(self, reply: str) -> str:
        """A line for each check that failed, as a test suite gives. Like a real one, it does not say why."""
        return (
            "\n".join(f"Check {case} failed." for case in re.findall(r"missed (\d+)", reply))
            * self.shape.names_checks
        )

    def advise(self, report: str, most: int = 6) -> list[str]:
        return super().advise(
            " ".join(self.causes.get(tag, "") for tag in re.findall(r"\[(\w{8})\]", report)), most
        )

    def odds(self, notes: list[str], kind: int, case: int = 0, demands: int = 1) -> tuple[float, bool]:
        """Where all demands must be met, a line's drag and harm are shared among them."""
        odds, knows = super().odds(notes, kind, case)
        level = self.shape.ceiling if knows else self.shape.floor
        return level * (odds / level) ** (1 if self.shape.graded else 1 / demands), knows

    def expected(self, odds_of) -> float:
        combine = fmean if self.shape.graded else math.prod
        table = {
            (kind, n): odds_of(kind, n) for kind in range(self.shape.kinds) for n in {*map(len, self.unseen)}
        }
        return fmean(combine([table[kind, len(kinds)] for kind in kinds]) for kinds in self.unseen)

    def truth(self, prompt: str) -> float:
        notes = self.in_force(prompt)
        return self.expected(lambda kind, n: self.odds(notes, kind, 0, n)[0])

    def share_of_gain(self, prompt: str) -> float:
        best = self.expected(lambda kind, n: self.shape.ceiling)
        return (self.truth(prompt) - self.truth("")) / (best - self.truth(""))
