"""Reads the text of chosen turns, and joins them into conversations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from clawloop.core.errors import ConfigError
from clawloop.core.messages import Message
from clawloop.traces.history import dialogue, fingerprints
from clawloop.traces.importers.conventions import logged_in
from clawloop.traces.importers.entries import (
    NO_CONTENT,
    ODD,
    Call,
    Entry,
    Exchange,
    Lacking,
    Signal,
    Unusable,
)
from clawloop.traces.importers.platforms import SERVED
from clawloop.traces.importers.requests import NO_TOOLS, RequestReader
from clawloop.traces.importers.rows import CHAT
from clawloop.traces.index import IndexedTurn, Place

Scan = Callable[[Collection[str]], Iterable[tuple[Place, Entry]]]
"""Reads the logs again, and gives the entries at these locations."""


class Replay(NamedTuple):
    exchange: Exchange
    asked: str
    """A fingerprint of the dialogue before the reply."""
    answered: str
    """A fingerprint of the dialogue with the reply."""
    earlier: list[str]
    """The `answered` of each earlier reply in its history, in order."""


class Replays:
    """Reads turns out of the logs that `turns` were indexed from."""

    def __init__(self, scan: Scan, turns: list[IndexedTurn], reader: RequestReader) -> None:
        self._scan, self._turns, self._reader = scan, turns, reader
        self._prints: dict[tuple[str, int], tuple[str, Message]] = {}

    def read(self, turns: list[IndexedTurn]) -> Iterator[tuple[IndexedTurn, Replay | str]]:
        """Yield each turn with its replay, or with the reason why it has none."""
        found = self._exchanges(turns)
        toolless = self._toolless({turn.group for turn, each in found.items() if lacks_tools(each)})
        for turn, exchange in found.items():
            if turn.group in toolless and isinstance(exchange, Exchange) and not exchange.tools:
                exchange = Lacking(NO_TOOLS, "tools")
            yield turn, self._replay(exchange) if isinstance(exchange, Exchange) else str(exchange)

    def _toolless(self, groups: set[str]) -> set[str]:
        """Return those conversations in which some call shows that the logger leaves out the tools."""
        others = self._exchanges(
            [turn for turn in self._turns if turn.group in groups and turn.format not in (CHAT, SERVED)]
        )
        return {
            turn.group for turn, each in others.items() if isinstance(each, Lacking) and each.part == "tools"
        }

    def _exchanges(self, turns: list[IndexedTurn]) -> dict[IndexedTurn, Exchange | Unusable]:
        involved = [*turns, *(turn.above for turn in turns if turn.above)]
        places = {place for turn in involved for place in turn.places}
        calls: dict[Place, Call] = {}
        for place, entry in self._scan({where for where, _ in places}) if places else ():
            if place in places and isinstance(entry, Call):
                calls.setdefault(place, entry)
                if len(calls) == len(places):
                    break
        for turn in involved:
            if any(place not in calls or calls[place].span.id != turn.span.id for place in turn.places):
                raise ConfigError(
                    f"{turn.where}: it changed while it was read, or is a pipe; name a copy of it"
                )
        return {turn: self._exchange(turn, calls) for turn in turns}

    def _exchange(self, turn: IndexedTurn, calls: dict[Place, Call]) -> Exchange | Unusable:
        def signals(of: IndexedTurn | None) -> list[Signal]:
            contents = [calls[place].content for place in of.places] if of else []
            return [content for content in contents if isinstance(content, Signal)]

        content = calls[turn.places[-1]].content
        try:
            logged = (
                logged_in(signals(turn), signals(turn.above)) if isinstance(content, Signal) else content()
            )
            return self._reader.exchange_of(logged)
        except Unusable as reason:
            if str(reason) == NO_CONTENT and turn.above and not turn.above.is_whole_trace:
                return self._exchange(replace(turn.above, above=None), calls)
            return reason.with_traceback(None)
        except ODD:
            return Unusable(f"a record that is not laid out as in {turn.format}")

    def _replay(self, exchange: Exchange) -> Replay:
        asked, earlier = "", []
        for message in exchange.messages:
            if (key := (asked, id(message))) not in self._prints:  # the turns of a row share their messages
                self._prints[key] = fingerprints(dialogue([message]), asked)[-1], message
            asked = self._prints[key][0]
            if message["role"] == "assistant":
                earlier.append(asked)
        return Replay(exchange, asked, fingerprints([exchange.reply], asked)[-1], earlier)


def lacks_tools(exchange: Exchange | Unusable) -> bool:
    """Whether a request has tool calls in its history, and no tools."""
    if not isinstance(exchange, Exchange) or exchange.tools:
        return False
    return any("tool_calls" in message for message in exchange.messages)


def conversations_of(replays: dict[IndexedTurn, Replay]) -> dict[IndexedTurn, str]:
    """Return the name of each turn's conversation: by session, else by trace and the history it continues."""
    names: dict[IndexedTurn, str] = {}
    joined: dict[str, str] = {}
    waiting: dict[str, list[IndexedTurn]] = defaultdict(list)

    def root(name: str) -> str:
        while name in joined:
            name = joined[name]
        return name

    in_order = sorted(replays.items(), key=lambda pair: (len(pair[1].earlier), pair[1].answered))
    for number, (turn, replay) in enumerate(in_order):
        if turn.group.startswith("session "):
            names[turn] = turn.group
            continue
        names[turn] = turn.span.trace or f"{replay.answered} {number}"
        # A turn is gone on from once, or all conversations that open with "Hi" would be one.
        before = next((waiting[each].pop() for each in reversed(replay.earlier) if waiting.get(each)), turn)
        if (ours := root(names[turn])) != (theirs := root(names[before])):
            joined[ours] = theirs
        waiting[replay.answered].append(turn)
    return {turn: root(name) for turn, name in names.items()}
