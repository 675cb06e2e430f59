"""Upgrading the configs that earlier releases stored, as they are read. The files stay as they are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clawloop.config.draft import Draft, Overrides, read_draft
from clawloop.config.llm import Role
from clawloop.runs.directory import CALLS, CONFIG
from clawloop.runs.journal import read_records

RolesOf = Callable[[Draft], tuple[Sequence[Role], Sequence[Role]]]
"""Return the roles that a config's environment needs, and those that it uses if they are named."""

STUDY_REVISION = 2
"""A study stores its configs as they were written, without defaults. So it records which defaults it had."""

_FIRST_GRADERS = {"dataset": "exact", "command": "exact", "openclaw": "contains"}
_AGENTS_OWN = ("temperature", "max_tokens", "extra_body", "keep_models")


def read_stored_config(folder: Path, overrides: Overrides, roles_of: RolesOf) -> Draft:
    """Return the config stored in a directory, with its overrides, as this release would have stored it."""
    draft, stored = read_draft(folder / CONFIG, overrides), read_draft(folder / CONFIG)
    match stored.data, draft.data:
        case {"llm_clients": {"task": dict(before)} as named}, {
            "llm_clients": {"task": dict(now)} as clients
        }:
            if "judge" not in {*named, *clients} and _had_judge(folder, stored, roles_of):
                clients["judge"] = _judge_of(before, now)
    return draft


def upgrade_trial_config(draft: Draft, revision: int, roles_of: RolesOf) -> Draft:
    """Write out, in a trial's config, the defaults that have changed since its study began."""
    if revision < STUDY_REVISION:
        if grader := _FIRST_GRADERS.get(draft.data["env_type"]):
            draft.data["env_config"] = {"grader": grader} | (draft.data.get("env_config") or {})
        if "judge" in roles_of(draft)[0]:
            clients = draft.data["llm_clients"]
            clients.setdefault("judge", _judge_of(clients["task"], clients["task"]))
    return draft


def _had_judge(folder: Path, stored: Draft, roles_of: RolesOf) -> bool:
    """Whether a config that names no judge used one. The task's model then played that role."""
    if "env_type" not in stored.data:  # a served directory
        return True
    needed, optional = roles_of(stored)
    calls = (call for _, call in read_records(folder / CALLS))
    return "judge" in needed or ("judge" in optional and any(call.get("role") == "judge" for call in calls))


def _judge_of(stored_task: dict[str, Any], task: dict[str, Any]) -> dict[str, Any]:
    """Return the stored task client as a judge. It follows a new address or key, but not another model."""
    is_same = all(stored_task.get(key) == task.get(key) for key in ("model", "provider"))
    judge = {
        key: value for key, value in (task if is_same else stored_task).items() if key not in _AGENTS_OWN
    }
    return judge | {"dry_run_role": judge.get("dry_run_role") and "judge"}
