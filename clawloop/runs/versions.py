"""versions.jsonl: each version that a server made, again whenever its stage changes.

The last line with the stage `served` is the active one.
"""

import time
from pathlib import Path
from typing import Literal

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError
from clawloop.runs import migrations
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import Journal, read_records
from clawloop.runs.layout import VERSIONS
from clawloop.runs.policies import StoredPolicy
from clawloop.runs.result import Stored
from clawloop.runs.stored import checked
from clawloop.runs.writer import RunWriter

ReleaseStage = Literal["served", "candidate", "rejected"]
"""A candidate is on trial as a canary, or waits for approval."""

BARE = -1
"""What stands for a version's number where a turn was held out, and so had nothing that was learned."""


def label_of(number: int) -> str:
    return "holdout" if number == BARE else str(number)


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Version(Stored):
    policy: StoredPolicy
    number: int
    parent: int | None = None
    """The version that it replaced, and that a rollback returns to."""
    origin: str
    time: str
    stage: ReleaseStage = "served"
    doubt: str | None = None
    """Why it gets no traffic until a person approves it, whatever the config says."""


class StoredVersions:
    """The versions of a served directory, whether or not a server is running on it."""

    current: Version

    def __init__(self, run: RunDir) -> None:
        self.by_number: dict[int, Version] = {}
        self.candidate: Version | None = None
        self.in_good_standing: frozenset[int] = frozenset()
        """The versions that an open conversation may keep: those active since the last rollback."""
        for _, record in read_records(file := run.path / VERSIONS):
            self._adopt(checked(migrations.version(record), Version, file, run.policies))

    def policy(self, number: int) -> Policy:
        if number == BARE:
            return Policy(self.current.policy.system_prompt)
        return self.by_number.get(number, self.current).policy

    def _adopt(self, version: Version) -> None:
        before = self.by_number.get(version.number)
        self.by_number[version.number] = version
        if version.stage == "served":
            is_rollback = before and before.stage != "candidate" and before.number != self.current.number
            self.in_good_standing = frozenset(
                [version.number, *(() if is_rollback else self.in_good_standing)]
            )
        if self.candidate and self.candidate.number == version.number:
            self.candidate = None
        if version.stage == "served":
            self.current = version
        elif version.stage == "candidate":
            self.candidate = version


class Versions(StoredVersions):
    """The versions, written by one thread alone. A request reads `current` once, so a swap is atomic."""

    def __init__(self, run: RunWriter, journal: Journal) -> None:
        super().__init__(run)
        self._run, self._journal = run, journal

    def add(self, policy: Policy, origin: str, stage: ReleaseStage, doubt: str | None = None) -> None:
        number, parent = len(self.by_number), self.current.number if self.by_number else None
        version = Version(number=number, parent=parent, origin=origin, time=now(), policy=policy, doubt=doubt)
        self.move(version, stage)

    def move(self, version: Version, stage: ReleaseStage) -> None:
        version = version.model_copy(update={"stage": stage})
        self._journal.append(version.model_dump(context=self._run.policies))
        self._journal.sync()
        self._adopt(version)


class RunAtVersion(RunDir):
    """A served directory, read as if that version were active."""

    def __init__(self, path: Path, number: int) -> None:
        super().__init__(path)
        versions = StoredVersions(self).by_number
        if not versions:
            raise ConfigError(f"--version: only a served directory has versions, and {path} is none")
        if number not in versions:
            known = f"name one from 0 to {max(versions)}" if max(versions) else "it has only version 0"
            raise ConfigError(f"--version: {path} has no version {number}; {known}")
        self._policy = versions[number].policy

    def policy(self) -> Policy:
        return self._policy
