"""Changes the active version. It needs no model and no key, so it also works while the server is down."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from clawloop.agent.policy import Policy
from clawloop.core.errors import ClawloopError
from clawloop.core.events import Listener
from clawloop.learn.registry import LEARNERS
from clawloop.learn.state import RunState
from clawloop.learn.weights.learner import prune_live_adapters
from clawloop.runs.journal import Journal
from clawloop.runs.layout import RESULT, VERSIONS
from clawloop.runs.result import Result
from clawloop.runs.versions import Version, Versions
from clawloop.runs.writer import claim


class Releases:
    """Keeps the saved state on the active version, so `export` and `load` give the agent that is served.

    The state is saved before a version is journalled. After a crash between the two, `publish` fixes it.
    """

    def __init__(self, state: RunState, versions: Versions, save: Callable[[], None]) -> None:
        self._state, self._versions, self._save = state, versions, save

    def publish(self, origin: str, *, as_candidate: bool, doubt: str | None = None) -> None:
        """Make a version of the state's policy, if it is new. It takes the place of any candidate."""
        state, versions = self._state, self._versions
        self._save()
        if not versions.by_number:
            versions.add(state.policy, origin, "served")
        elif state.policy not in [each.policy for each in (versions.current, versions.candidate) if each]:
            if versions.candidate:
                versions.move(versions.candidate, "rejected")
            versions.add(state.policy, origin, "candidate" if as_candidate or doubt else "served", doubt)
        if state.policy != versions.current.policy:
            state.adopt(versions.current.policy)
            self._save()
        prune_live_adapters(state, [each.policy.weights for each in versions.by_number.values()])

    def to_approve(self, number: int | None) -> Version:
        if (candidate := self._versions.candidate) is None:
            raise ClawloopError(f"no version is waiting; version {self._versions.current.number} is active")
        if number not in (None, candidate.number):
            raise ClawloopError(f"it is version {candidate.number} that is waiting, not {number}")
        return candidate

    def to_roll_back_to(self, number: int | None) -> Version:
        """Return version `number`, or else the parent of the candidate or of the active version."""
        newest = self._versions.candidate or self._versions.current
        if (number := newest.parent if number is None else number) is None:
            raise ClawloopError(f"version {newest.number} is the first; there is none before it")
        if (target := self._versions.by_number.get(number)) is None:
            raise ClawloopError(f"there is no version {number}; `clawloop status` lists them")
        return target

    def approve(self, number: int | None) -> dict[str, Any]:
        return self._activate(self.to_approve(number), self._versions.current)

    def roll_back(self, number: int | None) -> dict[str, Any]:
        versions, target = self._versions, self.to_roll_back_to(number)
        candidate = versions.candidate
        for undone in filter(None, (candidate, versions.current)):
            self._undo(undone.policy, target.policy)
        self._state.adopt(target.policy)
        if candidate and candidate is not target:
            self._save()
            versions.move(candidate, "rejected")
            return self._activate(target, candidate)
        return self._activate(target, versions.current)

    def _undo(self, policy: Policy, target: Policy) -> None:
        self._state.adopt(policy)
        for learner in dict.fromkeys(chain(*LEARNERS.values())):  # a restart may change the mode
            learner.on_rollback(self._state, target)

    def _activate(self, target: Version, replaced: Version) -> dict[str, Any]:
        self._state.adopt(target.policy)
        self._save()
        self._versions.move(target, "served")
        prune_live_adapters(self._state, [each.policy.weights for each in self._versions.by_number.values()])
        return {"status": "ok", "version": target.number, "from_version": replaced.number}


def needs_of(policy: Policy) -> dict[str, Any]:
    """Return the fields of result.json that say what an agent has besides its playbook."""
    return {"weights": policy.weights, "nearest_examples": policy.nearest.k if policy.nearest else 0}


@contextmanager
def while_down(path: Path, emit: Listener) -> Iterator[Releases]:
    """Lock a served directory, as a server would, and yield its `Releases`."""
    with claim(path, resume=True) as run, closing(Journal(path / VERSIONS)) as journal:
        state, result = RunState(run, run.checkpoint(), emit), run.result() or Result(run_dir=str(path))
        run.rewind(state.checkpoint)

        def save() -> None:
            state.save()
            run.write(RESULT, result.model_copy(update=needs_of(state.policy)))

        yield Releases(state, Versions(run, journal), save)
