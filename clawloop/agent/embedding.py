"""Getting the vectors that a policy needs through the run's client, so that applying it never blocks."""

from collections.abc import Sequence

from clawloop.agent.embedder import Embedder
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, opening_of
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.messages import Message
from clawloop.llm.client import LLMClient
from clawloop.llm.embedding import EmbeddingClient


async def embed_request(client: LLMClient | None, policy: Policy, messages: Sequence[Message]) -> None:
    """Embed what the policy will look up for this conversation. Apply it before the next `await`."""
    await embed_opening(client, policy.router, messages)
    if (nearest := policy.route(messages).nearest) and nearest.embedder:
        await embed_with(client, nearest.embedder, [*filter(None, [nearest.question(messages)])])


async def embed_opening(client: LLMClient | None, router: Router | None, messages: Sequence[Message]) -> None:
    if router and router.scorer.embedder:
        await embed_with(client, router.scorer.embedder, [opening_of(messages)])


async def embed_with(
    client: LLMClient | None, embedder: Embedder, texts: Sequence[str], *, keep: bool = False
) -> None:
    """Have the embedder know these texts. An inherited local one needs no client in the config.

    `keep` is for a run's own tasks. They belong to no episode, so a failure on them stops the run.
    """
    if not (unknown := [text for text in dict.fromkeys(texts) if keep or embedder.known(text) is None]):
        return
    try:
        if isinstance(client, EmbeddingClient) and client.config.model == embedder.model:
            vectors = await client.vectors(unknown)
        else:
            vectors = await in_thread(lambda: [*map(embedder.vector, unknown)])
    except EpisodeError as error:
        raise RunFailed(f"{error}; check llm_clients.embedder") if keep else error from None
    embedder.remember(dict(zip(unknown, vectors, strict=True)), keep=keep)
