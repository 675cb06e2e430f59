"""Embedding a run's tasks, for whichever learner wants their vectors."""

from collections.abc import Sequence

from clawloop.agent.embedder import Embedder
from clawloop.agent.embedding import embed_with
from clawloop.config.llm import LLMClientConfig
from clawloop.config.secrets import env_variable, omit_secrets
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Extras, Workload
from clawloop.learn.state import RunState
from clawloop.llm.embedding import EmbeddingClient, calls_to_embed
from clawloop.llm.factory import Clients

BUDGET_SHARE = 0.5
"""The most that embedding may spend, as a share of the calls that are left."""
KEY_VARIABLE = "EMBEDDER_API_KEY"
"""Where an export looks for a key that the config wrote out, and that is therefore not stored."""


def embedder_of(config: LLMClientConfig) -> Embedder:
    """Return what a policy stores of the client. It holds no secret."""
    if config.provider == "local":
        return Embedder(model=config.model)
    address, variable = config.endpoint
    if config.api_key is not None:
        variable = env_variable(config.api_key) or KEY_VARIABLE
    return Embedder(
        model=config.model, address=address, key_variable=variable, extra_body=omit_secrets(config.extra_body)
    )


async def embedder_for(
    texts: Sequence[str],
    clients: Clients,
    experience: Experience,
    state: RunState,
    embedder: Embedder | None = None,
) -> Embedder | None:
    """Return an embedder that knows these texts, or None if the run has none or cannot afford it.

    It is `embedder`, or else the config's, or else the one that the run inherited.
    """
    client, budget = clients.get("embedder"), experience.budget
    embedder = embedder or (embedder_of(client.config) if client else state.checkpoint.start.embedder)
    if not embedder:
        return None
    try:
        if isinstance(client, EmbeddingClient) and (missing := client.missing(texts)):
            budget.ledger.require(calls_to_embed(client.config, len(missing)) / BUDGET_SHARE)
            state.emit(PhaseStarted(f"Embedding {len(missing):,} texts"))
        await embed_with(client, embedder, texts, keep=True)
    except BudgetExhausted:
        if budget.ledger.unplanned_stop:
            raise
        state.emit(Notice("Warning: the budget is too small to embed the rows, so likeness is by n-grams."))
        return None
    return embedder


def embedding_extras(workload: Workload) -> Extras:
    """Return what the plan says of embedding every task. A local embedder makes no call."""
    embedder = workload.config.llm_clients.get("embedder")
    if not (embedder and (calls := calls_to_embed(embedder, sum(workload.sizes.values())))):
        return Extras()
    return Extras(
        calls=calls, lines=[f"Every row's input is sent to the embedder, in about {counted(calls, 'call')}."]
    )
