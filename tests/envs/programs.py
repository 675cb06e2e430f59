"""Playing one episode of an environment that runs a program."""

import asyncio
import json
from pathlib import Path

from clawloop import TrainConfig
from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.launch.validation import set_up
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.engine import Job
from clawloop.rollout.local import open_local_engine

POLICY = Policy(playbook=Playbook(entries=(Rule(id="r1", text="Be brief."),)))


def write_tasks(*rows):
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "tasks.jsonl"


def play(env_type, client, row, policy=POLICY, files=(), **settings):
    settings["path"] = write_tasks(row)
    agent = {"llm_clients": {"task": client}, "playbook": {"files": [*files]}}
    setup = set_up(TrainConfig(env_type=env_type, env_config=settings, **agent))

    async def main():
        async with (
            open_clients(setup.config.clients_for(setup.needs.roles), Ledger(setup.config.budget)) as clients,
            open_local_engine(setup.builder, setup.config, clients, Path()) as engine,
        ):
            return await engine.run(Job(next(iter(engine.tasks)), policy))

    return asyncio.run(main())
