"""Writing each format. An export appears whole or not at all, and replaces nothing."""

import json
import os
import re
import shlex
import shutil
import textwrap
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import yaml

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError, require_extra
from clawloop.core.files import writing
from clawloop.core.messages import text_of
from clawloop.runs.directory import RunDir
from clawloop.runs.export.package import check_package_name, write_package

MAX_NAME = 64
MAX_DESCRIPTION = 1024

# Some hosts run !`command` and a block fenced by ```! in a shell, as they load the skill.
RUN_ON_LOAD = re.compile(r"(?<=!)(?=`)|(?<=`{3})(?=!)")


def skill_name(text: str, suffix: str = "") -> str:
    """Return the nearest valid name: lower-case letters and digits, in words joined by single hyphens."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall("[a-z0-9]+", plain))
    return (words[: MAX_NAME - len(suffix)].rstrip("-") or "run") + suffix


def skill_file(policy: Policy, name: str, description: str | None) -> str:
    """Return the text of a SKILL.md (https://agentskills.io/specification). `name` is its folder's."""
    if name != skill_name(name):
        raise ConfigError(
            f"--output: a skill's folder has a name of at most {MAX_NAME} lower-case letters, digits and "
            f"single hyphens; use {skill_name(name)!r}, not {name!r}"
        )
    description = _default_description(policy, name) if description is None else description
    # Readers find the end of the front matter by its dashes, wherever they stand.
    description = re.sub("-{3,}", "—", " ".join(description.split()))
    if not 0 < len(description) <= MAX_DESCRIPTION:
        raise ConfigError(f"--description: say when to use the skill, in 1 to {MAX_DESCRIPTION} characters")
    head = yaml.safe_dump(
        {"name": name, "description": description}, sort_keys=False, allow_unicode=True, width=2**30
    )
    sections = [f"# {name}", policy.own_prompt, policy.playbook.text]
    body = "\n\n".join(filter(None, sections))
    return f"---\n{head}---\n\n{RUN_ON_LOAD.sub(' ', body)}\n"


def _default_description(policy: Policy, name: str) -> str:
    role = textwrap.shorten(re.sub("[<>]", " ", policy.own_prompt), 300, placeholder="…")
    use = (
        f"Use it when the job is this: {role}" if role else f"Use it for {name.removesuffix('-skill')} tasks."
    )
    return f"Rules learned from practice. {use}"


Format = Literal["prompt", "messages", "diff", "skill", "python", "peft", "merged"]

_WITH_WEIGHTS: tuple[Format, ...] = ("peft", "merged")
_WITH_CODE: tuple[Format, ...] = ("python", *_WITH_WEIGHTS)
_BESIDES_A_PATCH: tuple[Format, ...] = ("prompt", "messages", "skill", *_WITH_CODE)


def left_out(policy: Policy, form: Format) -> list[str]:
    """Name the parts of the policy that this format cannot carry."""
    playbook, router = policy.playbook, policy.router
    in_requests = [each for each in playbook.placed if each.place and not each.place.is_system_prompt]
    in_files = [each for file in policy.files for each in file.entries_in(playbook)]
    elsewhere = [each for each in (*playbook.rules, *playbook.replacements) if each not in in_files]
    carriers: list[tuple[str, object, tuple[Format, ...]]] = [
        ("weights", policy.weights, _WITH_WEIGHTS),
        ("router", router and router.uses_teacher, _WITH_CODE),
        ("nearest examples", policy.nearest, _WITH_CODE),
        ("hold on its replies", policy.form, _WITH_CODE),
        ("edits to your own prompts and tools", in_requests, ("diff", *_WITH_CODE)),
        ("rules and edits outside playbook.files", policy.files and elsewhere, _BESIDES_A_PATCH),
        ("examples as chat turns", playbook.examples, ("messages", *_WITH_CODE)),
    ]
    return [name for name, part, formats in carriers if part and form not in formats]


def fitting_format(policy: Policy) -> Format:
    """Return the plainest format that carries all of it."""
    order: list[Format] = ["prompt", "messages", "diff", "python", "peft"]
    if policy.playbook.placed:  # the user's own text has changed, and a diff shows where
        order.insert(0, "diff")
    return next(form for form in order if not left_out(policy, form))


def export_command(policy: Policy, run_dir: str | Path) -> str:
    return f"clawloop export {shlex.quote(str(run_dir))} --format {fitting_format(policy)}"


def refuse_partial(policy: Policy, form: Format, run_dir: Path) -> None:
    if not (parts := left_out(policy, form)):
        return
    problem = f"--format {form} cannot carry this agent's {' and '.join(parts)}, so it would score otherwise"
    remedy = f"use `{export_command(policy, run_dir)}`"
    if form in ("prompt", "skill", "diff") and parts[0].startswith(("nearest", "examples")):
        remedy += ", or learn plain text with playbook.max_examples=0 playbook.nearest_examples=0"
    if policy.form:
        remedy += "; with playbook.hold_answers=false, a run leaves its replies free"
    raise ConfigError(f"{problem}; {remedy}")


MESSAGES_FILE = "messages.json"
PACKAGE = "agent"
"""Beside weights, the Python package that makes the requests that they were measured with."""
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def as_messages(policy: Policy) -> str:
    """Return, as JSON, the messages that training put ahead of each conversation."""
    return json.dumps(policy.apply([]), indent=2, ensure_ascii=False)


def as_prompt(policy: Policy) -> str:
    return "\n\n".join(map(text_of, policy.apply([])))


def default_folder(run: RunDir, form: Format) -> Path:
    if form == "python":
        return Path(
            re.sub(r"^(?=\d)", "run_", skill_name(run.path.resolve().name, "-agent").replace("-", "_"))
        )
    return Path(skill_name(run.path.resolve().name, suffix=f"-{form}"))


def export_text(text: str, file: Path) -> None:
    with _new(file) as draft:
        _write(draft, f"{text}\n")


def export_package(run: RunDir, policy: Policy, folder: Path) -> None:
    check_package_name(folder.name)
    with _new(folder) as draft:
        write_package(run.with_settings(policy), draft)


def export_skill(run: RunDir, policy: Policy, folder: Path, description: str | None) -> None:
    if not policy.playbook.entries:
        raise ConfigError(f"{run.path}: its playbook is empty, so there is no skill to export")
    _refuse_taken(folder)
    text = skill_file(policy, folder.name, description)
    with _new(folder) as draft:
        draft.mkdir()
        _write(draft / "SKILL.md", text)


def export_adapter(run: RunDir, policy: Policy, folder: Path) -> None:
    """Write the adapter, without the optimiser's state, and the messages that it was measured with."""
    adapter = _adapter_of(run, policy)
    with _new(folder) as draft:
        draft.mkdir()
        for name in _ADAPTER_FILES:
            shutil.copyfile(adapter / name, draft / name)
        _write_requests(run, policy, draft)


def export_merged(run: RunDir, policy: Policy, folder: Path) -> None:
    adapter = _adapter_of(run, policy)
    require_extra("local", "--format merged", "torch", "transformers")
    with _new(folder) as draft:
        from clawloop.llm.local.model import save_merged

        save_merged(run.settings().model, adapter, draft)
        _write_requests(run, policy, draft)


def has_fixed_messages(policy: Policy) -> bool:
    return not left_out(replace(policy, weights=None), "messages")


def _write_requests(run: RunDir, policy: Policy, folder: Path) -> None:
    if has_fixed_messages(policy):
        _write(folder / MESSAGES_FILE, as_messages(policy))
    else:
        write_package(run.with_settings(policy), folder / PACKAGE)


def _adapter_of(run: RunDir, policy: Policy) -> Path:
    if (result := run.result()) is None or (
        not result.weights and result.status in ("failed", "interrupted")
    ):
        raise ConfigError(f"{run.path}: an adapter is chosen when a run ends; let it end, or use --resume")
    if policy.weights is None:
        raise ConfigError(
            f"{run.path}: it returned no weights, which takes mode weight or full and an adapter that "
            f"beats the base model; use `{export_command(policy, run.path)}`"
        )
    for name in _ADAPTER_FILES:
        if not (file := run.path / policy.weights / name).is_file():
            raise ConfigError(f"{file}: no such file; restore the run's checkpoints")
    return run.path / policy.weights


@contextmanager
def _new(path: Path) -> Iterator[Path]:
    """Yield where to make what then becomes `path`. It appears whole or not at all, and replaces nothing."""
    _refuse_taken(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            yield (draft := Path(scratch, path.name))
            _refuse_taken(path)  # merging takes minutes
            draft.rename(path)


def _refuse_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise ConfigError(f"--output: {path} exists, and an export replaces nothing; name a new one")


def _write(file: Path, text: str) -> None:
    file.write_bytes(text.encode(errors="backslashreplace"))
