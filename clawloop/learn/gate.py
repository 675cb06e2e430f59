"""The one test that every change must pass: does it beat the current agent on val, by more than noise?

A cheap screen drops most changes, and can keep none. A paired trial then decides at fixed counts, and
goes on only while the call is close. docs/learning.md gives the reasons and the measured error rates.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel

from clawloop.agent.policy import Policy
from clawloop.config.train import GateConfig
from clawloop.core.stats import means_by, sign_flip_z
from clawloop.core.task import FULL_REWARD, Task
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner

PANEL_SIZE = 64
"""The most tasks that are screened on, and the step between looks."""
MAX_REPEATS = 8
KEEP_Z = 1.7
FIRST_KEEP_Z = 2.0
FIRST_DROP_Z = -0.3
FEWEST_WINS = math.ceil(KEEP_Z**2)
"""With fewer tasks won, no change can reach KEEP_Z."""
PROBE_SIZE = 6
"""Failed tasks, and as many solved ones, in the screen's first look."""
CLEAR_HARM = 4

Finding = Literal["better", "worse", "no gain", "unproven"]


class Verdict(BaseModel):
    finding: Finding
    episodes: int
    """Paired val episodes that it rests on."""
    wins: int
    losses: int
    gain: float | None = None
    """Known only after a trial: the screen picks its tasks, so their mean is no estimate."""
    z: float | None = None
    val_reward: float | None = None

    @property
    def kept(self) -> bool:
        return self.finding == "better"

    def __str__(self) -> str:
        size = "" if self.gain is None else f"val {self.gain:+.2f}, "
        return (
            f"{self.finding}: {size}{self.wins} tasks won and {self.losses} lost in {self.episodes} episodes"
        )


class Pair(NamedTuple):
    task: Task
    current: float
    candidate: float | None
    """None if only the candidate errored, twice."""

    @property
    def difference(self) -> float:
        """An error is a full loss, or a change could win by failing to finish the hard tasks."""
        return (
            -max(FULL_REWARD, abs(self.current)) if self.candidate is None else self.candidate - self.current
        )


def look_counts(n_val: int, config: GateConfig) -> list[int]:
    """The numbers of paired episodes at which a trial decides. Val is repeated when it runs out."""
    step = min(n_val, PANEL_SIZE, config.max_episodes)
    return list(range(step, min(config.max_episodes, n_val * MAX_REPEATS) + 1, step))


def bounds(look: int, looks: int) -> tuple[float, float]:
    """The z at which a look drops a change, and at which it keeps one. They meet at the last look."""
    left = 1 - look / (looks - 1) if looks > 1 else 0.0
    return KEEP_Z + (FIRST_DROP_Z - KEEP_Z) * left, KEEP_Z + (FIRST_KEEP_Z - KEEP_Z) * left


def fewest_episodes(n_val: int, config: GateConfig) -> int:
    """What keeping a clearly good change takes: both agents' first look, and the screen's replays."""
    first = look_counts(n_val, config)[0]
    return 2 * first + min(first, 2 * PROBE_SIZE)


def smallest_visible_gain(n_val: int, config: GateConfig) -> float:
    """The gain at which z is expected to be 2, for 0-or-1 rewards that differ by chance half the time."""
    episodes = look_counts(n_val, config)[-1]
    half = 2 / min(n_val, episodes)  # solves gain² = 4 (gain / tasks + 0.5 / episodes)
    return min(1.0, half + math.sqrt(half**2 + 2 / episodes))


class Gate:
    def __init__(self, runner: Runner, val: Sequence[Task], config: GateConfig) -> None:
        self.looks = look_counts(len(val), config)
        self._runner = runner
        self.val = val
        self._panel = val[: self.looks[0]]

    async def judge(self, current: Policy, candidate: Policy) -> Verdict:
        return await self._screen(current, candidate) or await self._trial(current, candidate)

    async def has_room(self, current: Policy) -> bool:
        """False if the agent is perfect over two looks: then nothing can beat it."""
        for count in self.looks[:2]:
            rewards = await self._runner.rewards([Job(task, current, n) for task, n in self._draws(count)])
            if any(reward not in (None, FULL_REWARD) for reward in rewards):
                return True
        return False

    async def _screen(self, current: Policy, candidate: Policy) -> Verdict | None:
        """Try the tasks that the agent fails, since a gain must come from there, and a few that it solves."""
        rewards = await self._runner.rewards([Job(task, current) for task in self._panel])
        scored = [
            (task, reward) for task, reward in zip(self._panel, rewards, strict=True) if reward is not None
        ]
        failed = [task for task, reward in scored if reward != FULL_REWARD]
        solved = [task for task, reward in scored if reward == FULL_REWARD][:PROBE_SIZE]
        half = max(2 * PROBE_SIZE, math.ceil(len(failed) / 2))
        # Where a trial goes on to other tasks, a gain too thin to show here could still be proved.
        sees_all = self.looks[-1] == self.looks[0] or len(self.val) < 2 * len(self._panel)
        for count in sorted({PROBE_SIZE, half, max(half, len(failed))}):
            pairs = await self._pairs(current, candidate, [(task, 0) for task in failed[:count] + solved])
            wins, losses = await self._confirmed(current, pairs)
            still_failed = sum(pair.current != FULL_REWARD and pair.difference <= 0 for pair in pairs)
            if losses >= CLEAR_HARM and losses > 2 * wins:
                return Verdict(finding="worse", episodes=len(pairs), wins=wins, losses=losses)
            if wins >= FEWEST_WINS or (wins > losses and not sees_all):
                break
            hopeless = count >= len(failed) or (count >= half and wins == 0 and sees_all)
            if hopeless and still_failed >= FEWEST_WINS and still_failed > 2 * wins:
                return Verdict(finding="no gain", episodes=len(pairs), wins=wins, losses=losses)
        return None

    async def _confirmed(self, current: Policy, pairs: list[Pair]) -> tuple[int, int]:
        """Wins and losses that stand when the agent has a second go: its first may have been luck."""
        changed = [pair for pair in pairs if pair.difference]
        again = await self._runner.rewards([Job(pair.task, current, 1) for pair in changed])
        standing = [
            pair.difference
            for pair, reward in zip(changed, again, strict=True)
            if reward is None or pair._replace(current=reward).difference * pair.difference > 0
        ]
        return sum(difference > 0 for difference in standing), sum(difference < 0 for difference in standing)

    async def _trial(self, current: Policy, candidate: Policy) -> Verdict:
        """Each task counts once however often it is played, so repeats cannot inflate the evidence."""
        for look, count in enumerate(self.looks):
            if not (pairs := await self._pairs(current, candidate, self._draws(count))):
                raise self._runner.failure("every val episode errored")
            differences = means_by((pair.task.id, pair.difference) for pair in pairs).values()
            z = sign_flip_z(differences)
            drop_z, keep_z = bounds(look, len(self.looks))
            if not drop_z < z < keep_z or await self._repeats_add_nothing(current, candidate, count, pairs):
                break
        rewards = means_by((pair.task.id, pair.candidate) for pair in pairs if pair.candidate is not None)
        return Verdict(
            finding=_finding(z),
            episodes=len(pairs),
            wins=sum(difference > 0 for difference in differences),
            losses=sum(difference < 0 for difference in differences),
            gain=fmean(differences),
            z=z,
            val_reward=fmean(rewards.values()) if rewards else None,
        )

    async def _repeats_add_nothing(
        self, current: Policy, candidate: Policy, count: int, pairs: list[Pair]
    ) -> bool:
        """Before val is first repeated: do the tasks that tell the two apart come out just the same again?"""
        if not count - self.looks[0] < len(self.val) <= count:
            return False
        changed = [pair for pair in pairs[: len(self.val)] if pair.difference]
        return not changed or changed == await self._pairs(
            current, candidate, [(pair.task, 1) for pair in changed]
        )

    def _draws(self, count: int) -> list[tuple[Task, int]]:
        return [(self.val[n % len(self.val)], n // len(self.val)) for n in range(count)]

    async def _pairs(self, current: Policy, candidate: Policy, draws: list[tuple[Task, int]]) -> list[Pair]:
        """Both agents' rewards. A draw on which the current agent errors says nothing, and is left out."""

        async def play(policy: Policy, some: list[tuple[Task, int]], attempt: int = 0) -> list[float | None]:
            jobs = [Job(task, policy, sample, attempt) for task, sample in some]
            return await self._runner.rewards(jobs, errors_expected=policy is candidate)

        pairs: list[Pair] = []
        for attempt in range(2):  # both play a failed draw again, which tells a bad change from an outage
            before = await play(current, draws, attempt)
            scored = [
                (draw, reward) for draw, reward in zip(draws, before, strict=True) if reward is not None
            ]
            after = await play(candidate, [draw for draw, _ in scored], attempt)
            draws = []
            for (draw, reward), new_reward in zip(scored, after, strict=True):
                if new_reward is None and attempt == 0:
                    draws.append(draw)
                else:
                    pairs.append(Pair(draw[0], reward, new_reward))
        return pairs


def _finding(z: float) -> Finding:
    if abs(z) >= KEEP_Z:
        return "better" if z > 0 else "worse"
    return "unproven" if z > 0 else "no gain"
