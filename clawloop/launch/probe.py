"""Trying each model and server that a config names, by hand and within a time limit."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, Field

from clawloop.config.budget import BudgetConfig
from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, describe
from clawloop.envs.remote.pool import REMEDY, RemoteAdapter
from clawloop.launch.settling import as_dry_run
from clawloop.launch.splitting import new_splits
from clawloop.launch.validation import Setup, set_up
from clawloop.llm.embedding import EmbeddingClient
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.local import open_local_engine

GRACE = 2.0
"""Seconds that a check which ran out of time is given to close what it opened."""

_QUESTION = "Reply with the word OK."
_WHITE_SQUARE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAK0lEQVR42u3MMREA"
    "AAgEoNf+nTWEmwcBqMlNRyAQCAQCgUAgEAgEAsHzYAFQLQF/OJ8+2wAAAABJRU5ErkJggg=="
)


class Finding(BaseModel):
    name: str
    ok: bool
    detail: str
    """What was found, or what is wrong and how to fix it."""
    checks: dict[str, bool] = Field(default_factory=dict)
    """For a server of the environment, each of its health checks by name."""
    is_bad_input: bool = Field(default=False, exclude=True)


async def probe(config: TrainConfig, seconds: float) -> list[Finding]:
    """Call each model once, and build and health-check the environment. Runs no episode."""
    setup = set_up(config)
    servers: list[Finding] = []
    checks = [
        _within(seconds, f"{role} model", _ask(role, client, setup))
        for role, client in setup.clients().items()
        if role in setup.config.llm_clients  # the others are the task model again
    ]
    checks.append(_within(seconds, f"{config.env_type} environment", _build(setup, servers)))
    return [*await asyncio.gather(*checks), *servers]


async def _within(seconds: float, name: str, check: Awaitable[str]) -> Finding:
    """Run a check on its own loop and thread, so that not even blocking code holds the rest up."""
    failed = partial(Finding, name=name, ok=False)
    limited = asyncio.wait_for(check, seconds)
    try:
        detail = await asyncio.wait_for(in_thread(asyncio.run, limited), seconds + GRACE)
    except TimeoutError:
        return failed(detail=f"no answer in {seconds:g} s; check it, or raise --timeout")
    except Exception as error:
        return failed(detail=describe(error), is_bad_input=isinstance(error, ConfigError))
    return Finding(name=name, ok=True, detail=detail)


async def _ask(role: Role, config: LLMClientConfig, setup: Setup) -> str:
    is_local = config.provider == "local"
    config = config.model_copy(update={"max_retries": 0} | ({"max_tokens": 1} if is_local else {}))
    shows_image = role == "task" and setup.needs.images
    parts = [{"type": "text", "text": _QUESTION}, {"type": "image_url", "image_url": {"url": _WHITE_SQUARE}}]
    async with open_clients({role: config}, Ledger(BudgetConfig())) as clients:
        if isinstance(client := clients[role], EmbeddingClient):
            await client.vectors([_QUESTION])
        else:
            await client.chat([{"role": "user", "content": parts if shows_image else _QUESTION}])
    if config.is_mock:
        return "is a mock"
    place = "in this process" if is_local else f"at {config.endpoint.address}"
    return f"{config.model} answers {place}" + (", and takes images" if shows_image else "")


async def _build(setup: Setup, servers: list[Finding]) -> str:
    """Build the environment with mock clients, so that a model's fault is not reported as its own."""
    with TemporaryDirectory() as scratch:
        async with (
            open_clients(as_dry_run(setup).clients(), Ledger(BudgetConfig())) as clients,
            open_local_engine(setup.builder, setup.config, clients, Path(scratch)) as engine,
        ):
            if isinstance(engine.adapter, RemoteAdapter):
                pool = engine.adapter.pool.servers
                healths = await asyncio.gather(*(server.health(thorough=True) for server in pool))
                for server, (passed, problem) in zip(pool, healths, strict=True):
                    detail = f"{problem}; {REMEDY}" if problem else f"{server.url}: {', '.join(passed)}"
                    servers.append(Finding(name="server", ok=not problem, detail=detail, checks=passed))
            else:
                await engine.check()
            splits = new_splits(setup, engine.tasks, setup.config.playbook.start_from)
    return ", ".join(f"{len(tasks):,} {split}" for split, tasks in splits.items()) + " tasks"
