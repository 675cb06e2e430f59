"""Assigns conversations to versions, and decides when a canary's trial ends. A conversation keeps its arm."""

import random
from collections.abc import Collection
from typing import Literal

from clawloop.config.llm import Role
from clawloop.config.serve import ServeConfig
from clawloop.measure.live_gains import LiveGain
from clawloop.runs.versions import BARE, Version, Versions
from clawloop.traces.turns import Assignment, Earlier, LiveTurn


class Assigner:
    def __init__(self, config: ServeConfig, versions: Versions, seed: int, roles: Collection[str]) -> None:
        self._config = config
        self._versions = versions
        self._rng = random.Random(seed)
        self._roles = roles

    def choose(self, earlier: Earlier | None) -> tuple[int, Assignment | None]:
        """Return the version, and the arm of a new conversation if there are several to draw from."""
        config, current, candidate = self._config, self._versions.current, self._versions.candidate
        holdout = 0.0 if current.policy == self._versions.policy(BARE) else config.holdout
        canary = candidate.number if candidate and trial_share(candidate, config) else None
        if earlier:
            is_in_arm = earlier.version == canary or (earlier.version == BARE and holdout)
            is_pinned = earlier.goes_on and self.may_go_on(earlier.version)
            return earlier.version if is_pinned or is_in_arm else current.number, None
        if not holdout and canary is None:
            return current.number, None
        period = current.number, holdout, canary, 0.0 if canary is None else config.canary
        if (draw := self._rng.random()) < holdout:
            return BARE, Assignment("holdout", *period)
        if canary is not None and draw < holdout + config.canary:
            return canary, Assignment("canary", *period)
        return current.number, Assignment("current", *period)

    def may_go_on(self, number: int) -> bool:
        """Whether an open conversation may keep this version. It leaves one that was rolled back."""
        candidate = self._versions.candidate
        return number in (BARE, *self._versions.in_good_standing, candidate and candidate.number)

    def role_for(self, turn: LiveTurn, earlier: Earlier | None) -> Role:
        """Return the role that answers a turn. A conversation keeps it, even if its opening is cut off."""
        policy = self._versions.policy(turn.version)
        answering = policy.for_role(earlier.role) if earlier else policy.route(turn.body["messages"])
        return answering.role if answering.role in self._roles else "task"


def trial_share(candidate: Version, config: ServeConfig) -> float:
    """Return the share of new conversations that try this candidate."""
    return 0.0 if candidate.doubt else config.canary


def canary_verdict(
    gain: LiveGain, config: ServeConfig
) -> Literal["worse", "better", "not shown worse"] | None:
    """Return the result of a canary's trial, or None while it goes on."""
    if gain.low is None or gain.high is None:
        return None
    if gain.high < 0:
        return "worse"
    if config.require_approval:
        return None
    if gain.low > 0:
        return "better"
    return "not shown worse" if min(gain.n, gain.control_n) >= config.canary_conversations else None
