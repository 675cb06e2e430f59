"""What a run or a server starts from: another run's whole agent, or a playbook written by hand."""

import logging
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clawloop.agent.files import SourceFile
from clawloop.agent.playbook import RULES_TITLE, Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.agent.protection import changes_protected
from clawloop.config.llm import Role
from clawloop.config.train import AgentConfig, PlaybookConfig, TrainConfig
from clawloop.core.errors import ConfigError, require_extra
from clawloop.core.files import read_text
from clawloop.core.task import Task
from clawloop.data.own_files import read_files
from clawloop.llm.vectors import LOCAL_PACKAGES
from clawloop.runs.directory import RunDir
from clawloop.runs.layout import EARLIER_TASKS, PLAYBOOK, is_run
from clawloop.runs.stored import read_model

MAX_BYTES = 2**22

_MARKER = re.compile(r"\s*(?:[-*+•–]|\d+[.)])\s+")
_NO_RULE = re.compile(rf"#(?!\d).*|[-*+•–_=\s]*|```\w*|{re.escape(RULES_TITLE)}")
"""A heading, a blank or ruled line, a code fence, or the title that an export gives its rules."""

log = logging.getLogger(__name__)


def starting_policy(config: AgentConfig) -> Policy:
    """Return the config's agent. Any system prompt or files that it sets replace the earlier run's."""
    policy = _inherited_policy(config)
    if policy.files and not isinstance(config, TrainConfig):  # a server's clients may have either text
        return policy
    files = read_files(config.playbook.files)
    for each in (each for file in files for each in file.misfits(policy.playbook)):
        log.warning("Warning: the edit %s is skipped, as %s.", each.id, each.misfit)
    return replace(policy, files=files, playbook=for_files(policy.playbook, files)) if files else policy


def for_files(playbook: Playbook, files: Sequence[SourceFile]) -> Playbook:
    """Return the playbook without the entries that would not change these files, as once they are patched."""
    by_name, spent = {file.name: file for file in files}, []
    for entry in playbook.placed if files else ():
        if name := entry.place and entry.place.file:
            if (file := by_name.get(name)) is None:
                raise ConfigError(f"playbook.files: the agent of start_from edits {name}; name that file too")
            spent += [entry] if file.edited(Playbook(entries=(entry,))) == file.text else []
    return Playbook(entries=tuple(entry for entry in playbook.entries if entry not in spent))


def _inherited_policy(config: AgentConfig) -> Policy:
    path = config.playbook.start_from
    if path is None or not Path(path).is_dir():
        return Policy(config.system_prompt, starting_playbook(config.playbook))
    run, task = RunDir(Path(path)), config.llm_clients["task"]
    policy = run.with_absolute_weights(run.policy())
    if run.prompt_reference and not config.system_prompt:
        raise ConfigError(
            f"system_prompt: the agent of {path} reads it from a variable, whose value is never stored; "
            f"set it here too, to {run.prompt_reference!r}"
        )
    _check(policy.playbook, config.playbook, Path(path))
    otherwise = f"or start from its rules alone, with playbook.start_from={Path(path, PLAYBOOK)}"
    if policy.weights and ((model := run.settings().model) != task.model or task.provider != "local"):
        raise ConfigError(
            f"llm_clients.task: the agent of {path} has weights for {model}; "
            f"name that model, with provider local, {otherwise}"
        )
    check_router(policy, config, f"the agent of {path}", f", {otherwise}")
    check_embedder(policy, config, f"the agent of {path}", f", {otherwise}")
    return replace(policy, system_prompt=config.system_prompt or policy.system_prompt)


def check_router(policy: Policy, config: AgentConfig, name: str, other_remedy: str = "") -> None:
    """Refuse a config that lacks the two models that the policy's router chooses between."""
    if not ((router := policy.router) and router.uses_teacher):
        return
    models: dict[Role, str] = {"task": router.task_model, "teacher": router.teacher_model}
    for role, model in models.items():
        if role not in config.llm_clients or config.llm_clients[role].model != model:
            raise ConfigError(
                f"llm_clients.{role}: {name} has a router, which was measured with {model} as its {role}; "
                f"name that model{other_remedy}"
            )


def check_embedder(policy: Policy, config: AgentConfig, name: str, other_remedy: str = "") -> None:
    """Refuse a config that names another embedder than the policy's, or none where that is on a server."""
    if not (embedder := policy.embedder):
        return
    client = config.llm_clients.get("embedder")
    if client.model != embedder.model if client else embedder.address:
        raise ConfigError(
            f"llm_clients.embedder: {name} compares requests by {embedder.model}; "
            f"name that model{other_remedy}"
        )
    if not client:
        require_extra("embed", f"the embedder of {name}", *LOCAL_PACKAGES)


def earlier_tasks(start: str | Path | None, tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks of the runs that `start` leads back to, with the splits that they had there.

    Where a playbook's run is gone, only its examples are known: they count as train tasks.
    """
    found: list[Task] = []
    shown: set[str] = set()
    seen: set[Path] = set()
    while start and (path := Path(start).resolve()) not in seen:
        seen.add(path)
        is_playbook = path.suffix.lower() == ".json" and path.is_file()
        if is_playbook:
            shown |= {example.task_id for example in read_model(path, Playbook).examples}
        if not is_run(folder := path.parent if is_playbook else path):
            break
        found += (run := RunDir(folder)).tasks() + run.tasks(name=EARLIER_TASKS)
        if (start := run.settings().start_from) and not Path(start).exists():
            shown |= {example.task_id for example in run.policy().playbook.examples}
    return found + [replace(task, split="train") for task in tasks if task.id in shown]


def starting_playbook(config: PlaybookConfig) -> Playbook:
    if config.start_from is None:
        return Playbook()
    path = Path(config.start_from)
    if path.is_dir():
        playbook = RunDir(path).policy().playbook
    elif path.suffix.lower() == ".json":
        playbook = read_model(path, Playbook)
    else:
        rules = dict.fromkeys(_rules_in(read_text(path, MAX_BYTES)))
        playbook = Playbook(entries=tuple(Rule(id=f"r{n}", text=text) for n, text in enumerate(rules, 1)))
    _check(playbook, config, path)
    return playbook


def _check(playbook: Playbook, config: PlaybookConfig, path: Path) -> None:
    if not (playbook.entries or path.is_dir()):
        raise ConfigError(
            f"playbook.start_from: {path} holds no entries; write one rule a line in a text file"
        )
    if blank := [rule.id for rule in playbook.rules if not rule.text.strip()]:
        raise ConfigError(f"playbook.start_from: the rule {blank[0]} of {path} has no text; remove it")
    if len({entry.id for entry in playbook.entries}) < len(playbook.entries):
        raise ConfigError(f"playbook.start_from: two entries of {path} share an id; give each its own")
    edited = [each.place.file for each in playbook.placed if each.place and each.place.file]
    if edited and not (config.files or path.is_dir()):
        raise ConfigError(f"playbook.files: {path} edits {edited[0]}; name that file, or start from its run")
    for each in playbook.replacements:
        if changes_protected(each, config.protect):
            raise ConfigError(
                f"playbook.protect: {each.id} of {path} changes a protected passage of {each.place.name}; "
                "lift the protection, or start from a playbook.json without that entry"
            )
    for name, size in (("max_tokens", playbook.tokens), ("max_examples", len(playbook.examples))):
        if size > getattr(config, name):
            raise ConfigError(f"playbook.{name}: {path} is over it; raise it to {size} or more")


def _rules_in(text: str) -> list[str]:
    """Return one rule for each line, without list markers. An indented line continues the one before."""
    rules: list[str] = []
    lines = [line for line in text.replace("\xa0", " ").splitlines() if not _NO_RULE.fullmatch(line.strip())]
    for line in textwrap.dedent("\n".join(lines)).splitlines():
        if marker := _MARKER.match(line):
            rules.append(line[marker.end() :].strip())
        elif line[0].isspace() and rules:
            rules[-1] += f" {line.strip()}"
        else:
            rules.append(line.strip())
    return rules
