"""versions.jsonl: each version that a server made, again whenever its stage changes.

The last line with the stage `served` is the one in force.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

from clawloop.agent.nearest import NearestExamples
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router
from clawloop.core.errors import ConfigError
from clawloop.runs.checkpoint import PolicyRecord
from clawloop.runs.directory import CHECKPOINTS, VERSIONS, RunDir, read_model
from clawloop.runs.journal import Journal, read_as
from clawloop.runs.result import Result
from clawloop.runs.writer import RunWriter

ReleaseStage = Literal["served", "candidate", "rejected"]
"""A candidate is on trial as a canary, or waits for approval."""

ROUTER_FILE = f"{CHECKPOINTS}/router-{{}}.json"

BARE = -1
"""Stands for a version's number where a turn was held out, and so had nothing that was learned."""


def label_of(number: int) -> str:
    return "holdout" if number == BARE else str(number)


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Version(PolicyRecord):
    number: int
    parent: int | None = None
    """The version that it replaced, and that a rollback returns to."""
    origin: str
    time: str
    stage: ReleaseStage = "served"
    doubt: str | None = None
    """Why it gets no traffic until a person approves it, whatever the config says."""
    nearest_file: str | None = None
    """Of its nearest examples, relative to the run directory. Versions with the same ones share it."""
    router_file: str | None = None


class StoredVersions:
    """Those of a served directory, whether or not a server is running on it."""

    def __init__(self, path: Path, system_prompt: str = "") -> None:
        self.by_number: dict[int, Version] = {}
        self.candidate: Version | None = None
        self.in_good_standing: frozenset[int] = frozenset()
        """The versions that an open conversation may keep: those active since the last rollback."""
        self.bare = Policy(system_prompt)
        self._path = path
        self._nearest: dict[str | None, NearestExamples | None] = {None: None}
        self._routers: dict[str | None, Router | None] = {None: None}
        for _, version in read_as(path / VERSIONS, Version.model_validate):
            self._adopt(version)

    def policy(self, number: int) -> Policy:
        return self.bare if number == BARE else self.by_number.get(number, self.current).policy

    def _adopt(self, version: Version) -> None:
        if (file := version.nearest_file) and file not in self._nearest:
            self._nearest[file] = read_model(self._path / file, NearestExamples)
        if version.router_file and version.router_file not in self._routers:
            self._routers[version.router_file] = read_model(self._path / version.router_file, Router)
        nearest, router = self._nearest[file], self._routers[version.router_file]
        version.policy = replace(
            version.policy, system_prompt=self.bare.system_prompt, nearest=nearest, router=router
        )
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
    """Written by the learner's thread alone. A request reads `current` once, so a swap is atomic."""

    def __init__(self, run: RunWriter, journal: Journal, system_prompt: str) -> None:
        super().__init__(run.path, system_prompt)
        self._run, self._journal = run, journal

    def add(self, policy: Policy, origin: str, stage: ReleaseStage, doubt: str | None = None) -> None:
        number, parent = len(self.by_number), self.current.number if self.by_number else None
        version = Version(number=number, parent=parent, origin=origin, time=now(), policy=policy, doubt=doubt)
        if policy.nearest:
            version.nearest_file = file = f"{CHECKPOINTS}/nearest-{policy.nearest.version}.json"
            if file not in self._nearest:
                self._run.write(file, policy.nearest)
                self._nearest[file] = policy.nearest
        if policy.router:
            version.router_file = file = ROUTER_FILE.format(policy.router.version)
            if file not in self._routers:
                self._run.write(file, policy.router, indent=None)
                self._routers[file] = policy.router
        self.move(version, stage)

    def move(self, version: Version, stage: ReleaseStage) -> None:
        version = version.model_copy(update={"stage": stage})
        self._journal.append(version.model_dump())
        self._journal.sync()
        self._adopt(version)


class RunAtVersion(RunDir):
    """A served directory, read as if that version were in force."""

    def __init__(self, path: Path, number: int) -> None:
        super().__init__(path)
        versions = StoredVersions(self.path, self.settings().system_prompt).by_number
        if not versions:
            raise ConfigError(f"--version: only a served directory has versions, and {path} is none")
        if number not in versions:
            known = f"name one from 0 to {max(versions)}" if max(versions) else "it has only version 0"
            raise ConfigError(f"--version: {path} has no version {number}; {known}")
        self._policy = versions[number].policy

    def policy(self) -> Policy:
        return self._policy

    def result(self) -> Result:
        return (super().result() or Result()).model_copy(update={"weights": self._policy.weights})
