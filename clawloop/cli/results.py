"""The commands that export what a run learned and report on it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError
from clawloop.core.events import printable
from clawloop.core.files import expand_home
from clawloop.report import check_page_path
from clawloop.runs.directory import RunDir
from clawloop.runs.export import formats as exports
from clawloop.runs.export.diff import as_diff, beyond_cwd, misfits, with_files_as_they_are
from clawloop.runs.export.formats import MESSAGES_FILE, PACKAGE, Format, refuse_partial
from clawloop.runs.layout import REPORT, VERSIONS
from clawloop.runs.versions import RunAtVersion
from clawloop.serve.wording import describe_gain, describe_trial

commands = typer.Typer()

_FORMATS = (
    "prompt: one system prompt. messages: the JSON to send ahead of a conversation. "
    "diff: a patch for playbook.files, or else the changes to your own texts. skill: an Agent Skills folder. "
    "python: a package that needs no clawloop. peft: the LoRA adapter. merged: the model with it."
)
_AS_TEXT = {"prompt": exports.as_prompt, "messages": exports.as_messages, "diff": as_diff}
_OUTPUT = "A new file or folder. Unset, text is printed, and a folder is named after the run."


@commands.command()
def export(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, or a served directory.")],
    form: Annotated[Format, typer.Option("--format", help=_FORMATS)] = "prompt",
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT)] = None,
    description: Annotated[
        str | None, typer.Option(help="For a skill: what it does and when an agent should load it.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(help="The version of a served directory. Unset, the active one.")
    ] = None,
) -> None:
    """Export what a run learned, for use elsewhere. A format that cannot carry all of it is refused.

    Example: clawloop export runs/tickets --format python -o tickets_agent
    """
    run = RunDir(run_dir) if version is None else RunAtVersion(run_dir, version)
    if description is not None and form != "skill":
        raise ConfigError("--description: only a skill has one; add --format skill")
    refuse_partial(policy := run.policy(), form, run_dir)
    target = expand_home(output) if output else exports.default_folder(run, form)
    printed, measured = str(target), policy
    if form == "diff":
        policy = with_files_as_they_are(policy, run.settings().files)
    if form == "skill":
        exports.export_skill(run, policy, target, description)
    elif form == "python":
        exports.export_package(run, policy, target)
    elif form == "peft":
        exports.export_adapter(run, policy, target)
    elif form == "merged":
        exports.export_merged(run, policy, target)
    else:
        text = _AS_TEXT[form](policy)
        if output:
            exports.export_text(text, target)
        else:
            printed = text
    if sys.stdout.isatty():
        print(printable(printed))
    else:  # the bytes that --output would write, whatever the locale
        typer.echo(printed.encode(errors="backslashreplace"))
    for note in (*_notes(run, policy, form, version), *_changed_files(measured, policy)):
        print(printable(f"Note: {note}"), file=sys.stderr)


def _changed_files(measured: Policy, now: Policy) -> Iterator[str]:
    for before, after in zip(measured.files, now.files, strict=True):
        if before != after and after.text == before.edited(measured.playbook):
            yield f"{after.name} has been patched already."
        elif before != after:
            yield f"{after.name} has changed since it was measured; the patch is for its present text."


def _live_gain(run: RunDir, version: int | None) -> str:
    from clawloop.serve.status import stored_status  # imports numpy

    status = stored_status(run.path)
    number = status["version"] if status and version is None else version
    if status and (gain := status["versions"][number]["live_gain"]):
        return f"the live gain of version {number} is {describe_gain(gain)} held out."
    if status and (trial := describe_trial(status["versions"][number])):
        return f"{trial}."
    return "no gain has been measured for this version; serve.holdout measures it on live traffic."


def _notes(run: RunDir, policy: Policy, form: Format, version: int | None) -> Iterator[str]:
    """Yield notes on this agent's measured gain, and on what the export needs beside it."""
    result = run.result()
    if (run.path / VERSIONS).is_file():
        yield _live_gain(run, version)
    elif result is None or result.gain is None:
        yield "no gain has been measured for this run."
    elif result.gain.high < 0:
        yield f"this agent scored below its baseline on {result.split}, by more than noise."
    for limit in result.broken_limits if result else ():
        yield f"this agent breaks the limit {limit}."
    for each in misfits(policy):
        yield f"the edit {each.id} is skipped, as {each.misfit}."
    if form == "diff" and not (policy.playbook.rules or policy.playbook.replacements):
        yield "this run changed none of your texts."
    if form == "diff" and (skipped := beyond_cwd(policy)):
        yield f"in this folder, `git apply` skips {' and '.join(skipped)}; run it at the repository's top."
    if form in ("peft", "merged") and not exports.has_fixed_messages(policy):
        yield f"the weights were measured on the requests of its package `{PACKAGE}`; call its apply_request."
    elif form in ("peft", "merged") and policy.apply([]):
        yield f"the weights were measured with {MESSAGES_FILE} ahead of each conversation; send it too."


@commands.command(context_settings={"allow_extra_args": True})
def report(
    context: typer.Context,
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, or a served directory.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"The page. Unset, RUN_DIR/{REPORT}.")
    ] = None,
) -> None:
    """Write an HTML report on a run, which may still be going.

    Example: clawloop report runs/tickets -o tickets.html
    """
    from clawloop.report.page import write_report

    if others := context.args:
        raise ConfigError(
            f"RUN_DIR: a report is on one run; for two, use clawloop compare {run_dir} {others[0]}"
        )
    file = expand_home(output or run_dir / REPORT)
    if output or file.exists():
        check_page_path(file)
    write_report(run_dir, file)
    print(file)
