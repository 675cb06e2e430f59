"""How a budget of episodes is divided into steps and rounds. A step is rounds of practice and trials."""

import math

FEWEST_COMPARED = 8
SMALLEST_ROUND, LARGE_ROUND = 6, 64
SMALLEST_STEP, LARGEST_STEP = 24, 256
EPISODES_PER_REFLECTION = 24
TRIALS_PER_PRACTICE = 2
"""Where `episodes_per_iter` is given, a step may run this many times as many episodes to test edits."""
HORIZON = 2000
"""A larger budget is spent no faster than this one, since learning is often done well before it ends."""
LEAST_PRACTICE = 0.12
"""The share of a round that looks for new failures, however much is in doubt."""
LATE = 0.12
"""The last share of the budget, in which a new edit could not be tested."""


def round_size(horizon: float, concurrency: int) -> int:
    """Return a round's episodes: few for a small budget, since each round learns from the last."""
    size = min(max(SMALLEST_ROUND, round(0.15 * horizon**0.8)), LARGEST_STEP)
    if size <= 0.7 * concurrency:
        return size
    # In a round of two waves, slots refill while the first wave's results are handled.
    return concurrency * max(1 + (size >= LARGE_ROUND), round(size / concurrency))


def step_size(*, room: float, steps_left: float, round: int, n_tasks: int, practice: int | None) -> int:
    """Return a step's episodes, given the room that is left for all the steps."""
    if practice:
        return practice * (1 + TRIALS_PER_PRACTICE)
    even_share = room / steps_left if math.isfinite(steps_left) else 0
    return int(max(4 * round, min(even_share, LARGEST_STEP, 2 * n_tasks)))


def least_worth(horizon: float, *, is_exploring: bool) -> float:
    """Return the regret that a trial must save. While exploring, it competes with finding new edits."""
    return (0.06 if is_exploring else 0.02) / horizon
