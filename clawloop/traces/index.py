"""Indexes a log's turns without their text, and joins them to their ratings."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from clawloop.traces.account import Account
from clawloop.traces.importers.entries import Call, Entry, Rating, Score, Signal, Span
from clawloop.traces.importers.rows import CHAT

MAX_DEPTH = 100
"""The most spans to follow above a call. It also ends a cycle of parents."""

Place = tuple[str, int]
"""A record's location, and the number of one of the calls that were found there."""


@dataclass(slots=True, eq=False)
class IndexedTurn:
    format: str
    places: list[Place]
    span: Span
    response_id: str
    is_whole_trace: bool
    group: str
    """The name of its conversation, as far as ids tell it."""
    ratings: list[tuple[str, Rating]]
    """The turn's ratings, each with its location."""
    above: "IndexedTurn | None" = None
    """The call or the agent's run that made this call, whose span may hold parts of its request."""

    @property
    def where(self) -> str:
        return self.places[0][0]


class Index:
    """Collects a log's entries. Records come in any order, so nothing is joined until all are in.

    A call that cannot be replayed is a turn like any other, so that its rating never moves to another.
    """

    def __init__(self, account: Account) -> None:
        self._account = account
        self._turns: list[IndexedTurn] = []
        self._by_id: dict[tuple[str, str], IndexedTurn] = {}
        self._parents: dict[str, str] = {}
        self._sessions: dict[str, str] = {}
        self._scores: list[tuple[str, Score]] = []
        self._damaged: set[str] = set()
        self._bare: set[IndexedTurn] = set()

    def add(self, place: Place, entry: Entry) -> None:
        if isinstance(entry, Call):
            self._add_call(place, entry)
        elif isinstance(entry, Score):
            self._scores.append((place[0], entry))
        elif isinstance(entry, Span):
            self._add_span(entry)
        else:
            self._account.skip(entry.reason, place[0])
            self._damaged.update(filter(None, entry.ids))

    def turns(self) -> list[IndexedTurn]:
        turns = self._innermost() if self._parents or self._has_whole_traces() else self._turns
        turns.sort(key=attrgetter("span.time"))
        turns = self._without_echoes(turns) if self._bare else turns
        for turn in turns:
            if session := turn.span.session or self._sessions.get(turn.span.trace):
                turn.group = f"session {session}"
        self._join_ratings(turns)
        return turns

    def _add_span(self, span: Span) -> None:
        if span.id and span.parent:
            self._parents[span.id] = span.parent
        if span.trace and span.session:
            self._sessions[span.trace] = span.session

    def _add_call(self, place: Place, call: Call) -> None:
        format, span, content, response_id, ratings, is_whole_trace, gist = call
        own = [(place[0], rating) for rating in ratings] if ratings else []
        turn = IndexedTurn(
            format, [place], span, response_id, is_whole_trace, span.trace or gist or span.id, own
        )
        if format != CHAT:  # rows may share an id
            self._add_span(span)
            if span.id and (same := self._by_id.setdefault((span.trace, span.id), turn)) is not turn:
                same.response_id = same.response_id or response_id
                if not isinstance(content, Signal):
                    self._account.skip("a call that was logged twice", place[0])
                elif content.attributes:  # the span, whose log records came before it
                    same.format, same.span, same.is_whole_trace = format, span, is_whole_trace
                same.places.append(place)
                return
        if isinstance(content, Signal) and content.is_bare:
            self._bare.add(turn)
        self._turns.append(turn)

    def _has_whole_traces(self) -> bool:
        return any(turn.is_whole_trace for turn in self._turns)

    def _innermost(self) -> list[IndexedTurn]:
        """Return the turns, without those that only wrap a model call."""
        wrappers = set()
        for turn in self._turns:
            for depth, id in enumerate(self._ancestors(turn.span)):
                if (outer := self._by_id.get((turn.span.trace, id))) and (outer.is_whole_trace or not depth):
                    turn.above, turn.response_id = (
                        outer,
                        turn.response_id or ("" if depth else outer.response_id),
                    )
                    wrappers.add(outer)
                    break
        with_calls = {turn.span.trace for turn in self._turns if not turn.is_whole_trace}
        return [
            turn
            for turn in self._turns
            if turn not in wrappers and not (turn.is_whole_trace and turn.span.trace in with_calls)
        ]

    def _without_echoes(self, turns: list[IndexedTurn]) -> list[IndexedTurn]:
        """Return the turns, without the bare spans that a provider's SDK writes during a logged call."""
        kept: list[IndexedTurn] = []
        latest: dict[str, IndexedTurn] = {}
        for turn in turns:
            if (
                turn not in self._bare
                or len(turn.places) > 1
                or (turn.above and not turn.above.is_whole_trace)
            ):
                latest[turn.span.trace] = turn
            elif (outer := latest.get(turn.span.trace)) and 0 < turn.span.end <= outer.span.end:
                outer.response_id = outer.response_id or turn.response_id
                continue
            kept.append(turn)
        return kept

    def _ancestors(self, span: Span) -> Iterator[str]:
        id = span.id
        for _ in range(MAX_DEPTH):
            if not (id := self._parents.get(id, "")):
                return
            yield id

    def _join_ratings(self, turns: list[IndexedTurn]) -> None:
        """Attach ratings to turns. One of a span, a trace or a session goes to its last call."""
        if not self._scores:
            return
        last: dict[str, IndexedTurn] = {}
        for turn in turns:
            span = turn.span
            last[span.trace] = last[span.session or self._sessions.get(span.trace, "")] = turn
            if span.parent:
                last |= dict.fromkeys(self._ancestors(span), turn)
        own = {turn.response_id: turn for turn in turns} | {turn.span.id: turn for turn in turns}
        damaged = self._damaged | {self._sessions[id] for id in self._damaged if id in self._sessions}
        for where, (rating, target, _) in sorted(self._scores, key=lambda pair: pair[1].time):
            if not (rated := target and (own.get(target) or last.get(target))):
                self._account.skip("a rating whose id belongs to no turn", where)
            elif (
                damaged
                and (target not in own or rated.is_whole_trace)
                and damaged & {target, rated.span.trace}
            ):
                self._account.skip(
                    "a rating of a trace with a broken record, which may be its last call", where
                )
            else:
                rated.ratings.append((where, rating))
