"""Indexes a log's turns without their text, and joins them to their ratings and conversations."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from clawloop.core.messages import counted
from clawloop.traces.history import dialogue, fingerprints
from clawloop.traces.importers import Found, Skip
from clawloop.traces.importers.entries import Call, Exchange, Rating, Span
from clawloop.traces.scales import Opinion

PLACES_NAMED = 3
MAX_DEPTH = 100
"""The most spans to follow above a call. It also ends a cycle of parents."""


@dataclass
class Account:
    """The counts of what was found in the logs, and of what was skipped and why."""

    formats: Counter[str] = field(default_factory=Counter)
    conversations: int = 0
    turns: int = 0
    opinions: Counter[Opinion] = field(default_factory=Counter)
    rating_name: str = ""
    comments: int = 0
    corrections: int = 0
    distinct_prompts: int = 0
    """The number of distinct prompts among the rated turns."""
    tasks: int = 0
    redacted: int = 0
    """The number of tasks from which a secret was removed."""
    skipped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The first few locations of each reason for a skip."""

    def skip(self, reason: str, where: str) -> None:
        self.skipped[reason] += 1
        if len(places := self.places.setdefault(reason, [])) < PLACES_NAMED and where not in places:
            places.append(where)

    def skips(self) -> list[str]:
        return [
            f"{count:,} × {reason} ({self.places_of(reason)})" for reason, count in self.skipped.most_common()
        ]

    def places_of(self, reason: str) -> str:
        """Return the first locations of the records skipped for this reason, naming each file once."""
        first, *others = self.places[reason]
        file = first.rpartition(", ")[0]
        more = ["…"] if self.skipped[reason] > PLACES_NAMED else []
        return ", ".join([first, *(place.removeprefix(f"{file}, ") for place in others), *more])

    def __str__(self) -> str:
        rated = self.opinions.total()
        opinions = ", ".join(f"{count:,} {opinion}" for opinion, count in self.opinions.most_common())
        name = f" by {self.rating_name!r}" if self.rating_name else ""
        said = f"{counted(self.comments, 'comment')}, {counted(self.corrections, 'correction')}"
        sample = ", a sample; env_config.max_tasks sets its size" if self.tasks < rated else ""
        rows = [
            ("Ratings", f"{counted(rated, 'turn')} rated{name}: {opinions}; {said}"),
            ("Prompts", f"{self.distinct_prompts:,} distinct among the rated turns"),
            ("Tasks", f"{self.tasks:,}{sample}"),
            *([("Redacted", f"secrets in {counted(self.redacted, 'task')}")] if self.redacted else []),
            *(("" if n else "Skipped", text) for n, text in enumerate(self.skips())),
        ]
        found = f"{counted(self.conversations, 'conversation')} and {counted(self.turns, 'turn')}"
        title = f"Found {found} ({', '.join(self.formats)})."
        return "\n".join([title, *(f"  {name:<12}{text}" for name, text in rows)])


@dataclass(slots=True, eq=False)
class IndexedTurn:
    where: str
    span: Span
    response_id: str
    is_whole_trace: bool
    asked: str
    """A fingerprint of the dialogue before the reply."""
    answered: str
    """A fingerprint of the dialogue with the reply."""
    earlier: tuple[str, ...]
    """The `answered` of each earlier reply in its history, the latest first."""
    conversation: str = ""
    ratings: list[tuple[str, Rating]] = field(default_factory=list)
    """The turn's ratings, each with its location."""


def fingerprints_of(exchange: Exchange) -> tuple[str, str, tuple[str, ...]]:
    """Return a turn's `asked`, `answered` and `earlier`."""
    said = dialogue(exchange.messages)
    *prefixes, answered = fingerprints([*said, exchange.reply])
    earlier = [prefixes[n] for n, message in enumerate(said, 1) if message["role"] == "assistant"]
    return prefixes[-1], answered, tuple(reversed(earlier))


class Index:
    """Collects a log's entries. Records come in any order, so nothing is joined until all are in."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._turns: list[IndexedTurn] = []
        self._by_id: dict[tuple[str, str], IndexedTurn] = {}
        self._parents: dict[str, str] = {}
        self._sessions: dict[str, str] = {}
        self._ratings: list[tuple[str, Rating]] = []
        self._without_content: list[tuple[str, Skip]] = []

    def add(self, where: str, found: Found) -> None:
        format, entry = found
        if isinstance(entry, Call | Skip) and format:
            self._account.formats[format] += 1
        if isinstance(entry, Call):
            self._add_call(where, entry)
        elif isinstance(entry, Span):
            self._add_span(entry)
        elif isinstance(entry, Rating):
            self._ratings.append((where, entry))
        elif entry.span_id:
            self._without_content.append((where, entry))
        else:
            self._account.skip(entry.reason, where)

    def turns(self) -> list[IndexedTurn]:
        with_calls = {turn.span.trace for turn in self._turns if not turn.is_whole_trace}
        turns = [turn for turn in self._turns if not (turn.is_whole_trace and turn.span.trace in with_calls)]
        turns.sort(key=lambda turn: turn.span.time)
        read = {turn.span.id for turn in turns} if self._without_content else set()
        for where, skip in self._without_content:
            if skip.span_id not in read:
                read.add(skip.span_id)
                self._account.skip(skip.reason, where)
        self._join_ratings(turns)
        self._join_conversations(turns)
        return turns

    def _add_span(self, span: Span) -> None:
        if span.id and span.parent:
            self._parents[span.id] = span.parent
        if span.trace and span.session:
            self._sessions[span.trace] = sys.intern(span.session)

    def _add_call(self, where: str, call: Call) -> None:
        span = call.span
        turn = IndexedTurn(
            where, span, call.response_id, call.is_whole_trace, *fingerprints_of(call.exchange)
        )
        if span.id and (same := self._by_id.setdefault((span.id, turn.answered), turn)) is not turn:
            if not call.ratings or same.where != where:
                self._account.skip("a call that was logged twice", where)
            turn = same
        else:
            self._turns.append(turn)
        turn.ratings += [(where, rating) for rating in call.ratings]

    def _session_of(self, turn: IndexedTurn) -> str:
        return turn.span.session or self._sessions.get(turn.span.trace, "")

    def _join_ratings(self, turns: list[IndexedTurn]) -> None:
        """Attach ratings to turns.

        One of a span, a trace or a session goes to its last call: the reply that was seen.
        """
        last: dict[str, IndexedTurn] = {}
        wanted = {rating.target for _, rating in self._ratings}
        for turn in turns:
            above = [turn.span.parent or self._parents.get(turn.span.id, "")]
            while above[-1] in self._parents and len(above) < MAX_DEPTH:
                above.append(self._parents[above[-1]])
            last |= dict.fromkeys(
                wanted.intersection([*above, turn.span.trace, self._session_of(turn)]), turn
            )
        for turn in turns:
            last |= dict.fromkeys(wanted.intersection([turn.span.id, turn.response_id]), turn)
        for where, rating in sorted(self._ratings, key=lambda pair: pair[1].time):
            if rating.target and (rated := last.get(rating.target)):
                rated.ratings.append((where, rating))
            else:
                self._account.skip("a rating whose id belongs to no turn", where)

    def _join_conversations(self, turns: list[IndexedTurn]) -> None:
        """Group turns into conversations: by session, else by trace and by the history they continue."""
        joined: dict[str, str] = {}
        waiting: dict[str, list[IndexedTurn]] = defaultdict(list)

        def root(name: str) -> str:
            while name in joined:
                name = joined[name]
            return name

        for number, turn in enumerate(sorted(turns, key=lambda turn: (len(turn.earlier), turn.answered))):
            if session := self._session_of(turn):
                turn.conversation = f"session {session}"
                continue
            turn.conversation = turn.span.trace or f"{turn.answered} {number}"
            # A turn is gone on from once, or all conversations that open with "Hi" would be one.
            before = next((waiting[each].pop() for each in turn.earlier if waiting.get(each)), turn)
            if (ours := root(turn.conversation)) != (theirs := root(before.conversation)):
                joined[ours] = theirs
            waiting[turn.answered].append(turn)
        for turn in turns:
            turn.conversation = root(turn.conversation)
