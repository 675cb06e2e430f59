"""Commands that learn from live traffic. Each imports what it needs, so that the others start fast."""

import asyncio
import gc
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from clawloop.cli.arguments import AsJson, ConfigPath, Overrides
from clawloop.core.concurrency import run_blocking
from clawloop.core.events import Notice, print_event, printable
from clawloop.llm.local.torchrun import refuse_torchrun
from clawloop.runs.writer import InUse
from clawloop.serve.config import LiveConfig, load_live_config, served_directory
from clawloop.serve.releases import Releases, while_down
from clawloop.serve.wording import (
    describe_approval,
    describe_figures,
    describe_outcome,
    describe_rollback,
    describe_status,
    describe_stored,
)

commands = typer.Typer()

ServerConfig = Annotated[
    Path | None,
    typer.Argument(
        metavar="[CONFIG]",
        help="The server's config or directory. Unset, your server on port 30000.",
    ),
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The server's port.")]
Address = Annotated[str | None, typer.Option("--url", help="The server's address, like http://host:30000.")]
Timeout = Annotated[float, typer.Option(min=0.001, max=1e7, help="Seconds to wait for the answer.")]


@commands.command()
def serve(
    config: ConfigPath,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Serve mock models: no key is needed, and nothing is kept.")
    ] = False,
) -> None:
    """Stand between an agent and its model, and learn from it.

    Example: clawloop serve serve.yaml serve.learn_after_episodes=32
    """
    refuse_torchrun("serve", "start it by itself")
    loaded = load_live_config(config, overrides or [])
    with ExitStack() as stack:
        if dry_run:
            loaded.output_dir = stack.enter_context(TemporaryDirectory())
            for role, client in loaded.llm_clients.items():
                client.dry_run_role = role
            print_event(Notice("Dry run: every model is a mock."))
        run_blocking(_serve_for_ever(loaded))


async def _serve_for_ever(config: LiveConfig) -> None:
    from clawloop.serve.server import serving

    async with serving(config, print_event):
        gc.freeze()  # or each full collection walks every imported module, while streams wait
        await asyncio.Future()


@commands.command()
def train_step(
    config: ServerConfig = None, port: Port = None, url: Address = None, timeout: Timeout = 600
) -> None:
    """Have a running server learn from its rated turns.

    Example: clawloop train-step serve.yaml
    """

    def describe(reply: dict[str, Any]) -> str:
        if reply["status"] == "skipped":
            return f"Skipped: {reply['message']}"
        if "edits_kept" in reply:
            print(printable(f"It {describe_outcome(reply)}."), file=sys.stderr)
        return f"Train step #{reply['step']} complete: {describe_figures(reply)}"

    _ask(config, port, url, timeout, "train_step", {}, describe)


@commands.command()
def status(
    config: ServerConfig = None,
    port: Port = None,
    url: Address = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Show a server's versions, live gain and last step.

    Example: clawloop status --port 30000
    """
    from clawloop.serve.remote import ServerDown
    from clawloop.serve.status import stored_status

    describe = (lambda reply: json.dumps(reply, indent=2)) if as_json else describe_status
    try:
        _ask(config, port, url, timeout, "status", None, describe)
    except ServerDown:
        if config and not as_json and (path := served_directory(config)) and (stored := stored_status(path)):
            print(printable(describe_stored(stored)), flush=True)  # what a rollback needs to know
        raise


@commands.command()
def rollback(
    config: ServerConfig = None,
    to: Annotated[
        int | None, typer.Option(help="A version from `clawloop status`. Unset, the one before.")
    ] = None,
    port: Port = None,
    url: Address = None,
    timeout: Timeout = 60,
) -> None:
    """Go back to an earlier version. This also turns down one that waits. The server may be down.

    Example: clawloop rollback serve.yaml --to 2
    """
    if not _change_while_down(config, port, url, Releases.roll_back, to, describe_rollback):
        _ask(config, port, url, timeout, "rollback", {"version": to}, describe_rollback)


@commands.command()
def approve(
    config: ServerConfig = None,
    version: Annotated[int | None, typer.Option(help="Refuse unless this is the one that waits.")] = None,
    port: Port = None,
    url: Address = None,
    timeout: Timeout = 60,
) -> None:
    """Give all traffic to the version that waits or is on trial. The server may be down.

    Example: clawloop approve serve.yaml --version 3
    """
    if not _change_while_down(config, port, url, Releases.approve, version, describe_approval):
        _ask(config, port, url, timeout, "approve", {"version": version}, describe_approval)


def _change_while_down(
    config: Path | None,
    port: int | None,
    url: str | None,
    change: Callable[[Releases, int | None], dict[str, Any]],
    number: int | None,
    describe: Callable[[dict[str, Any]], str],
) -> bool:
    """Change the config's directory itself, if no server holds it and no address was given."""
    if not (config and port is None and url is None and (path := served_directory(config))):
        return False
    with suppress(InUse), while_down(path, print_event) as releases:
        print(describe(change(releases, number)))
        print_event(Notice(f"No server is running on {path}; the next one will serve that version."))
        return True
    return False


def _ask(
    config: Path | None,
    port: int | None,
    url: str | None,
    seconds: float,
    action: str,
    body: object,
    describe: Callable[[dict[str, Any]], str],
) -> None:
    from clawloop.serve.remote import find_server

    server = find_server(config, port, url)
    reply = run_blocking(server.call("GET" if body is None else "POST", action, body, seconds))
    try:
        print(printable(describe(reply)))
    except (KeyError, TypeError):
        raise server.not_ours("its JSON has other fields") from None
