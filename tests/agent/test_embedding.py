"""Embedding ahead what a policy will look up."""

import asyncio

import pytest

from clawloop import Task
from clawloop.agent.embedding import calls_ahead, embed_ahead
from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer
from clawloop.config.budget import BudgetConfig
from clawloop.config.llm import LLMClientConfig
from clawloop.learn.embeddings import embedder_of
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from tests.learn.examples.desk import embeddings

CHAT = [{"role": role, "content": f"a turn of the {role}"} for role in ("user", "assistant", "user")]


@pytest.mark.parametrize(("turns", "calls"), [(1, 1), (3, 2)])
def test_the_plan_counts_the_calls_for_a_router_and_for_examples(model_server, turns, calls):
    """The router reads a chat's opening, and these examples read all of it."""
    server = model_server(embeddings)
    embedder = embedder_of(config := LLMClientConfig(**server.client("small")))
    example = KnownAnswer(task_id="known", cluster=0, messages=CHAT[:2], vector="AAAA")
    policy = Policy(
        nearest=NearestExamples(k=1, embedder=embedder, examples=(example,)),
        router=Router(task_model="a", teacher_model="b", threshold=0, scorer=Scorer(embedder=embedder)),
    )
    tasks = [Task("new", CHAT[:turns])]

    async def planned():
        async with open_clients({"embedder": config}, Ledger(BudgetConfig())) as clients:
            count = calls_ahead(clients["embedder"], policy, tasks)
            await embed_ahead(clients["embedder"], policy, tasks)
            return count

    assert asyncio.run(planned()) == len(server.bodies) == calls
