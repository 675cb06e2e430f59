"""Tickets whose spelling says nothing of their queue, an embedder that knows it, and models to run them."""

import json
import random
import string
import zlib
from pathlib import Path

from aiohttp import web

from tests.world import train_in

QUEUES = 4
_WORDS = {
    "animal": "dog cat horse rabbit sheep wolf tiger lion goat deer monkey zebra elephant bear fox pig",
    "country": "France Japan Brazil Kenya Spain Peru India Egypt Norway Italy Chile Cuba Poland Iran",
}
KINDS = {word: kind for kind, listed in _WORDS.items() for word in listed.split()}
"""Words that only a real embedder can sort."""


def queue_of(text):
    return zlib.crc32(text.encode()) % QUEUES


def ticket(number):
    return "".join(random.Random(number).choices(string.ascii_lowercase, k=12))


def embeddings(body, meaning=queue_of):
    """Answer /v1/embeddings, last text first, as a server may."""

    def vector(text):
        noise = random.Random(text)
        return [(n == meaning(text)) + noise.random() / 10 for n in range(8)]

    data = [{"index": n, "embedding": vector(text)} for n, text in enumerate(body["input"])]
    return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": 5 * len(data)}})


def shown(body):
    return [message["content"] for message in body["messages"] if message["role"] == "assistant"]


def copier(body):
    return (shown(body) or ["none"])[-1]


def right(body):
    return f"queue{queue_of(body['messages'][-1]['content'])}"


def desk(
    model, embedder=None, rows=80, text=ticket, answer=lambda text: f"queue{queue_of(text)}", **settings
):
    """Run with examples as the only thing that is learned. `embedder` is its client's config."""
    Path("rows.json").write_text(
        json.dumps([{"question": text(n), "answer": answer(text(n))} for n in range(rows)])
    )
    clients = {"task": {"model": "task", "api_base": "http://127.0.0.1:9/v1"}}
    defaults = {
        "env_type": "dataset",
        "env_config": {"path": "rows.json", "grader": "exact"},
        "llm_clients": clients | ({"embedder": embedder} if embedder else {}),
        "playbook": {"nearest_examples": "auto", "hold_answers": False},
        "n_iterations": 0,
    }
    return train_in(model, **defaults | settings)
