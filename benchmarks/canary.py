"""Simulated thumbs: how soon a worse canary is rolled back, how often an equal one is, and how often the
live gain's interval ever misses. The interval is the server's own, read after every rated conversation.

python -m benchmarks.canary
"""

from typing import NamedTuple

import numpy as np

from clawloop.config.serve import ServeConfig
from clawloop.measure.live_gains import Tally, running_interval

RUNS = 1000
HORIZON = 5000
"""Rated conversations, in both arms together."""
_AT_ONCE = 20


class Readings(NamedTuple):
    """A row for each run, and a column for each rated conversation. NaN until both arms have one."""

    n: np.ndarray
    control_n: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Trials(NamedTuple):
    rolled_back: np.ndarray
    n: np.ndarray
    """The canary's rated conversations when its trial ended."""


def readings(rng, runs, length, share, control_rate, change):
    is_new = rng.random((runs, length)) < share
    is_liked = rng.random((runs, length)) < control_rate + change * is_new
    tallies = []
    for arm in (is_new, ~is_new):
        total = np.cumsum(arm & is_liked, axis=1, dtype=np.float32)
        tallies.append(Tally(np.cumsum(arm, axis=1, dtype=np.float32), total, total))
    with np.errstate(divide="ignore", invalid="ignore"):
        _, low, high = running_interval([tuple(tallies)])
    return Readings(tallies[0].n, tallies[1].n, low, high)


def batches(runs, *world):
    rng = np.random.default_rng(0)
    return (readings(rng, _AT_ONCE, *world) for _ in range(runs // _AT_ONCE))


def endings(read, conversations):
    """The rule of `canary_verdict`, for all runs at once."""
    is_over = (read.high < 0) | (read.low > 0) | (np.minimum(read.n, read.control_n) >= conversations)
    assert is_over.any(axis=1).all()
    end = np.arange(len(is_over)), is_over.argmax(axis=1)
    return Trials(read.high[end] < 0, read.n[end])


def trials(runs, share, control_rate, change):
    conversations = ServeConfig().canary_conversations
    length = round(1.5 * conversations / share)
    ended = [endings(read, conversations) for read in batches(runs, length, share, control_rate, change)]
    return Trials(*map(np.concatenate, zip(*ended, strict=True)))


def misses(runs, share, control_rate, change):
    """The share of runs in which some reading lies wholly below the true change, and in which one misses."""
    below = missed = 0
    for read in batches(runs, HORIZON, share, control_rate, change):
        below += (read.high < change).any(axis=1).sum()
        missed += ((read.high < change) | (read.low > change)).any(axis=1).sum()
    return below / runs, missed / runs


def main():
    print(f"Simulated, {RUNS:,} runs for each figure.\n")
    print("| share | thumbs up | drop of 0.2 caught | after (median, 90th percentile) ", end="")
    print("| equal one rolled back | with no end to its trial | interval ever misses |")
    print("|---" * 7 + "|")
    for share, rate in ((0.1, 0.5), (0.1, 0.7), (0.1, 0.95), (0.5, 0.7)):
        worse, equal = trials(RUNS, share, rate, -0.2), trials(RUNS, share, rate, 0.0)
        median, late = np.percentile(worse.n[worse.rolled_back], [50, 90])
        endless, missed = misses(RUNS, share, rate, 0.0)
        caught = f"{worse.rolled_back.mean():.1%} | {median:.0f}, {late:.0f}"
        print(f"| {share} | {rate:.0%} | {caught} | {equal.rolled_back.mean():.1%} ", end="")
        print(f"| {endless:.1%} | {missed:.1%} |")
    print(f"\nAround a true gain of 0.2, the interval ever misses in {misses(RUNS, 0.5, 0.7, 0.2)[1]:.1%}.")


if __name__ == "__main__":
    main()
