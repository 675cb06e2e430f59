"""Upgrading what earlier releases stored, as it is read. No reader knows an earlier form.

Each upgrade leaves current data as it is, and so it does damaged data, which the reader then names.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.draft import Draft, Overrides, read_draft
from clawloop.config.llm import Role
from clawloop.core.episode import BASELINE, Episode
from clawloop.runs.journal import Record, read_records
from clawloop.runs.layout import ADDRESS, CALLS, CONFIG, NEAREST, PLAYBOOK, RESULT, ROUTER, VERSIONS, is_run
from clawloop.runs.policies import PolicyRecord
from clawloop.runs.result import Result

RolesOf = Callable[[Draft], tuple[Sequence[Role], Sequence[Role]]]
"""Return the roles that a config's environment needs, and those that it uses if they are named."""

STUDY_REVISION = 3
"""A study stores its configs as they were written, without defaults. So it records which defaults it had."""

_FIRST_GRADERS = {"dataset": "exact", "command": "exact", "openclaw": "contains"}
_ROLLED_BACK = "rolled back by the operator"
_AGENTS_OWN = ("temperature", "max_tokens", "extra_body", "keep_models")


def read_stored_config(folder: Path, overrides: Overrides, roles_of: RolesOf) -> Draft:
    """Return the config stored in a directory, with its overrides, as this release would have stored it."""
    draft, stored = read_draft(folder / CONFIG, overrides), read_draft(folder / CONFIG)
    _name_trackers(draft.data)
    match stored.data, draft.data:
        case {"llm_clients": {"task": dict(before)} as named}, {
            "llm_clients": {"task": dict(now)} as clients
        }:
            if "judge" not in {*named, *clients} and _had_judge(folder, stored, roles_of):
                clients["judge"] = _judge_of(before, now)
    return draft


def upgrade_trial_config(draft: Draft, revision: int, roles_of: RolesOf) -> Draft:
    """Write out, in a trial's config, the defaults that have changed since its study began."""
    if revision < 3:
        draft.data["playbook"] = {"nearest_examples": 0} | (draft.data.get("playbook") or {})
    if revision < 2:
        _name_trackers(draft.data)
        if grader := _FIRST_GRADERS.get(draft.data["env_type"]):
            draft.data["env_config"] = {"grader": grader} | (draft.data.get("env_config") or {})
        if "judge" in roles_of(draft)[0]:
            clients = draft.data["llm_clients"]
            clients.setdefault("judge", _judge_of(clients["task"], clients["task"]))
    return draft


def upgrade_best_config(draft: Draft, file: Path, roles_of: RolesOf) -> Draft:
    """Upgrade the winning config that a sweep wrote. An earlier release's lists `tensorboard`."""
    is_best = ".best" in file.name or (file.name.startswith("best") and file.with_name("sweep.json").exists())
    is_earlier = is_best and {"tensorboard", "env_type", "llm_clients"} <= draft.data.keys()
    return upgrade_trial_config(draft, 1, roles_of) if is_earlier else draft


def safe_serving_overrides(path: Path) -> list[str]:
    """Return overrides for the unsafe values that a stored config holds though nobody chose them.

    A stored config lists every default. Those of a training run, and of a server that recorded no address,
    let feedback rewrite the operator's text and go live untried.
    """
    folder = path.parent if path.name == CONFIG else path
    if not is_run(folder) or (folder / ADDRESS).exists():
        return []
    match read_draft(folder / CONFIG).data:
        case {"serve": {"require_approval": False}}:
            return ["playbook.rewrite=false", "serve.require_approval=null"]
    return ["playbook.rewrite=false"]


def agent(folder: Path, playbook: Playbook | None, result: Result | None) -> PolicyRecord:
    """Return the agent of a directory with no agent.json, in which each part has its own file."""
    result = result or Result()
    return PolicyRecord(
        playbook=playbook or Playbook(),
        weights=result.weights,
        nearest_file=NEAREST if result.nearest_examples or (folder / NEAREST).is_file() else None,
        router_file=ROUTER if result.routing or (folder / ROUTER).is_file() else None,
    )


def checkpoint(data: Any, folder: Path) -> Any:
    """Gather the policy of a state.json that has its fields at the top, and upgrade the learners' memory."""
    if not isinstance(data, dict):
        return data
    if "policy" in data:
        return data | {"learners": _in_rounds(data.get("learners", {}), folder)}
    parts = agent(folder, None, None)
    router_file = parts.router_file if (folder / VERSIONS).exists() else None  # a run fits its own anew
    return data | {
        "policy": data | {"nearest_file": parts.nearest_file, "router_file": router_file},
        "start": {"playbook": data.get("start", {})},
        "learners": _in_rounds(_memories(data.get("learners", {})), folder),
    }


def version(record: Record) -> Record:
    """Gather the policy of a line of versions.jsonl that has its fields at the top."""
    return {"policy": record} | record


def with_purposes(episodes: Iterable[tuple[int, Episode]], start: Policy) -> Iterator[tuple[int, Episode]]:
    """Stamp the baseline among a run's episodes that were stored without a purpose.

    A run opened with its baseline. Val episodes that follow a train episode were the learners'.
    """
    first, has_trained = None, False
    for offset, episode in episodes:
        if episode.purpose is None and episode.reward is not None and episode.policy != start.teacher.version:
            if episode.split == "train":
                has_trained = True
            else:
                first = first or episode.policy
                if episode.policy == first and (episode.split == "test" or not has_trained):
                    episode.purpose = BASELINE
        yield offset, episode


def _memories(learners: Any) -> Any:
    match learners:  # a server kept the adapter in training in its own memory
        case {"serve": {"head": head, "trained": trained, "rejected_on": _, **rest}}:
            learners = learners | {"serve": rest, "weights": {"head": head, "trained": trained}}
    match learners:  # edits were tried one after another
        case {"playbook": {"rejected": dict(rejected), "pending": pending, "entries_made": made}}:
            barred = {key: old["edit"] for key, old in rejected.items() if old["reason"] == _ROLLED_BACK}
            learners = learners | {
                "playbook": {"barred": barred, "inherited": pending or [], "entries_made": made}
            }
    return learners


def _in_rounds(learners: Any, folder: Path) -> Any:
    """Upgrade a playbook's memory from when a step was one round. Its candidates and episodes carry over."""
    match learners:
        case {"playbook": {"plan": _, "reflections": dict(paid), **rest}}:
            memory: dict[Any, Any] = rest
            edits = [edit for reflection in paid.values() for edit in reflection.get("edits", [])]
            memory |= {"steps": memory.get("rounds", 0), "inherited": [*memory.get("inherited", []), *edits]}
            if (folder / RESULT).exists() and json.loads((folder / RESULT).read_bytes()).get("final"):
                playbook = json.loads((folder / PLAYBOOK).read_bytes())
                budget = read_draft(folder / CONFIG).data.get("budget", {})
                memory["ended"] = {"playbook": playbook, "budget": budget}
            return learners | {"playbook": memory}
    return learners


def _name_trackers(config: dict[str, Any]) -> None:
    if config.pop("tensorboard", False):
        config["trackers"] = [*config.get("trackers", []), "tensorboard"]


def _had_judge(folder: Path, stored: Draft, roles_of: RolesOf) -> bool:
    """Whether a config that names no judge used one. The task's model then had that role."""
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
