"""How many episodes and reflections a step gets, given what is left of the budget."""

import math
from typing import NamedTuple

SMALLEST_STEP, LARGEST_STEP = 8, 256
EPISODES_PER_REFLECTION = 24
FEWEST_EPISODES = 3
"""With less room than this, learning ends."""
FEWEST_COMPARED = 8
TRIALS_PER_PRACTICE = 2
"""Where `episodes_per_iter` is given, a step may play this many times as many episodes to test edits."""


class StepPlan(NamedTuple):
    practice: int
    reflections: int
    trials: int


def comparison_episodes(total: float, cap: int) -> int:
    """What a budget of `total` episodes holds back for the last comparison."""
    return min(cap, max(FEWEST_COMPARED, 2 * int(0.24 * min(total, 10**6) ** 0.7)))


def plan_step(
    *, played: int, room: float, steps_left: float, n_tasks: int, concurrency: int, practice: int | None
) -> StepPlan:
    """A small budget takes small steps, since each one learns from the last; a large one fills the slots."""
    size = 0.55 * (played + room) ** 0.7
    if math.isfinite(room):
        size = max(size, room / steps_left)
    largest = min(LARGEST_STEP, 2 * max(n_tasks, SMALLEST_STEP))
    half = round(max(SMALLEST_STEP, min(size, largest)) / 2)
    if half > 0.7 * concurrency:
        half = min(concurrency * max(1, round(half / concurrency)), largest // 2)
    if practice is None:
        practice, trials = half if played else round(1.4 * half), half
    else:
        trials = max(TRIALS_PER_PRACTICE * practice, half if math.isfinite(room) else 0)
    reflections = max(1, round((practice + trials) / EPISODES_PER_REFLECTION))
    if room < practice + trials + reflections:
        if played and room < 0.65 * (practice + trials):  # too late to test a new edit
            return StepPlan(0, 0, int(room))
        reflections = max(1, min(reflections, int(room) // 8))
        practice = min(practice, int(room - reflections) // 2)
        trials = int(room - reflections) - practice
    return StepPlan(practice, reflections, trials)
