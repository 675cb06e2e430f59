"""What the requests of an episode showed of one of the user's files."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Sighting:
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The ranges of the file's characters that were shown."""
    filled: list[str] = field(default_factory=list)
    """The placeholders that a program had replaced."""

    def add(self, spans: Iterable[tuple[int, int]], filled: Iterable[str] = ()) -> None:
        self.spans, self.filled = sorted({*self.spans, *spans}), sorted({*self.filled, *filled})

    def shows(self, start: int, end: int) -> bool:
        return any(first <= start and end <= last for first, last in self.spans)
