"""Asking the reflector what would have turned failures into successes."""

from collections.abc import Sequence
from contextlib import suppress

from clawloop.config.train import PlaybookConfig
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.messages import BYTES_PER_TOKEN, Message, count_message_tokens, shorten
from clawloop.learn.rules.briefing import Briefing, build_prompt, is_echo
from clawloop.learn.rules.edits import Edit, says_the_same
from clawloop.learn.rules.memory import Reflection, ReflectorRecord
from clawloop.learn.rules.parsing import declines, listed_rules, parse_edits
from clawloop.learn.rules.texts import Texts
from clawloop.llm.client import LLMClient
from clawloop.llm.ledger import Ledger
from clawloop.llm.protocol import Reply, Request, TransientError

SHORT_TEXT = 400
SHRINK_ATTEMPTS = 3
REFLECTION_TOKENS = 1000
ESTIMATE_MARGIN = 1.5
MERGING = """\
You are shown the rules that an AI agent follows. Rewrite them as a shorter list that leads it to do \
exactly the same. Join the rules that ask for the same thing, and keep every name, value and condition. \
Reply with the list, one rule on each line."""


def wants_plain_question(client: LLMClient, record: ReflectorRecord, texts: Texts) -> bool:
    """Return whether to ask for a plain list of rules. A small model that is shown JSON writes junk in it.

    A model with no price may be small, and an agent with one short text needs few other edits.
    Such a model's third reflection in a row that adds no gain gets the other question.
    """
    is_simple = len(texts.all) <= 1 and all(len(text.versions[0]) <= SHORT_TEXT for text in texts.all)
    idle = max(record.calls_without_gain, record.nothing_new_in_a_row)
    return not client.priced(1, 1).usd and is_simple != (idle % 3 == 2)


async def reflect(
    client: LLMClient, ledger: Ledger, briefing: Briefing, config: PlaybookConfig, seed: int
) -> Reflection:
    """Ask for edits. A refused prompt may be too long, so it is tried again with less of the traces."""
    room = config.trace_tokens * BYTES_PER_TOKEN
    for attempt in range(SHRINK_ATTEMPTS):
        prompt = build_prompt(briefing, config, room // 3**attempt)
        try:
            return await _ask(client, ledger, prompt, seed)
        except EpisodeError as error:
            failure = error
            if isinstance(error, TransientError):  # it has had its retries
                break
    raise RunFailed(f"the reflector keeps failing: {failure}")


async def merge_rules(client: LLMClient, ledger: Ledger, rules: Sequence[str], seed: int) -> list[str]:
    """Return rules that should say the same in fewer words, or none if the reply has no such list."""
    listed = "\n".join(f"- {each}" for each in rules)
    prompt: list[Message] = [{"role": "system", "content": MERGING}, {"role": "user", "content": listed}]
    with suppress(EpisodeError):  # the playbook does without
        merged = [edit.text for edit in (await _ask(client, ledger, prompt, seed)).edits if edit.op == "add"]
        old, new = " ".join(rules), " ".join(merged)
        if len(new) < len(old) and says_the_same(new, old):
            return merged
    return []


async def _ask(client: LLMClient, ledger: Ledger, prompt: list[Message], seed: int) -> Reflection:
    # One reflection can cost more than the whole final test, so it must not dip into that reserve.
    reply_tokens = min(client.config.max_tokens or REFLECTION_TOKENS, REFLECTION_TOKENS)
    likely = client.priced(count_message_tokens(prompt), reply_tokens)
    ledger.require(1, likely.tokens * ESTIMATE_MARGIN, (likely.usd or 0.0) * ESTIMATE_MARGIN)
    return _read(await client.send(Request(prompt, seed=seed)))


def _read(reply: Reply) -> Reflection:
    if reply.finish_reason == "length":
        if edits := _own(listed_rules(reply.content.rpartition("\n")[0])):
            return Reflection(edits=edits)
        return Reflection(problem="the reflector's reply was cut off; raise llm_clients.reflector.max_tokens")
    edits = [] if reply.finish_reason == "content_filter" else _own(parse_edits(reply.content))
    if edits or (reply.finish_reason != "content_filter" and declines(reply.content)):
        return Reflection(edits=edits)
    said = repr(shorten(reply.content, 80)) if reply.content.strip() else f"empty, {reply.finish_reason}"
    return Reflection(
        problem=f"the reflector's reply held no edit ({said}); try another llm_clients.reflector"
    )


def _own(edits: list[Edit]) -> list[Edit]:
    return [edit for edit in edits if not is_echo(edit.text)]
