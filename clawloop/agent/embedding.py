"""Getting the vectors that a policy needs through the run's client, so that applying it never blocks."""

from collections.abc import Iterable, Iterator, Sequence

from clawloop.agent.embedder import Embedder
from clawloop.agent.examples import asking
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, opening_of
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.messages import Message
from clawloop.core.task import Task
from clawloop.llm.client import LLMClient
from clawloop.llm.embedding import EmbeddingClient, calls_to_embed


async def embed_request(client: LLMClient | None, policy: Policy, messages: Sequence[Message]) -> None:
    """Embed what the policy will look up for this conversation. Apply it before the next `await`."""
    await embed_opening(client, policy.router, messages)
    if (nearest := policy.route(messages).nearest) and nearest.embedder:
        await embed_with(client, nearest.embedder, [*filter(None, [nearest.question(messages)])])


async def embed_opening(client: LLMClient | None, router: Router | None, messages: Sequence[Message]) -> None:
    if router and router.scorer.embedder:
        await embed_with(client, router.scorer.embedder, [opening_of(messages)])


def lookups(policy: Policy, tasks: Iterable[Task]) -> Iterator[tuple[Embedder, list[str]]]:
    """Yield each of the policy's embedders, with the texts that it will be asked for in these tasks."""
    chats = [*filter(None, map(asking, tasks))]
    if policy.router and policy.router.scorer.embedder:
        yield policy.router.scorer.embedder, [*map(opening_of, chats)]
    if policy.nearest and policy.nearest.embedder:
        yield policy.nearest.embedder, [*map(policy.nearest.question, chats)]


async def embed_ahead(client: LLMClient | None, policy: Policy, tasks: Iterable[Task]) -> None:
    """Embed what these tasks will look up, since one call for many is cheaper than one each."""
    for embedder, texts in lookups(policy, tasks):
        await embed_with(client, embedder, texts, keep=True)


def calls_ahead(client: LLMClient | None, policy: Policy, tasks: Iterable[Task]) -> int:
    """Return how many of the budget's calls `embed_ahead` takes."""
    if not isinstance(client, EmbeddingClient) or client.is_mock:
        return 0
    calls, sent = 0, set[str]()
    for _, texts in lookups(policy, tasks):
        calls += calls_to_embed(client.config, len(new := set(client.missing(texts)) - sent))
        sent |= new
    return calls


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
