"""Finding the passages of `playbook.protect` by their letters and digits alone."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from clawloop.agent.passages import Span, spans_of
from clawloop.agent.playbook import Replacement
from clawloop.core.errors import ConfigError
from clawloop.core.messages import UNSPACED

_INSIDE_A_WORD = re.compile(rf"(?<=[^\W_{UNSPACED}])[^\W_{UNSPACED}]")


def protected_spans(passage: str, text: str) -> list[Span]:
    """Return where `text` holds the passage as whole words, ignoring case, accents, spacing and marks."""
    if not (wanted := "".join(map(_folded, passage))):
        return spans_of(passage, text)
    folded = [*map(_folded, text)]
    positions = [position for position, letters in enumerate(folded) for _ in letters]
    starts = (found.start() for found in re.finditer(f"(?={wanted})", "".join(folded)))
    spans = ((positions[start], positions[start + len(wanted) - 1] + 1) for start in starts)
    return [span for span in spans if not any(_INSIDE_A_WORD.match(text, end) for end in span)]


def touches_protected(old: str, text: str, protect: Iterable[str]) -> bool:
    """Whether replacing `old` in `text` would change a protected passage."""
    protected = [span for passage in protect for span in protected_spans(passage, text)]
    return any(a < d and c < b for a, b in spans_of(old, text) for c, d in protected)


def changes_protected(entry: Replacement, protect: Sequence[str]) -> bool:
    """Whether a stored replacement changes a protected passage, judged by the lines that it kept."""
    is_part = any(protected_spans(entry.old, passage) for passage in protect)
    return is_part or touches_protected(entry.old, entry.lines or entry.old, protect)


def refuse_unmatched(protect: Sequence[str], texts: Iterable[str]) -> None:
    """Raise `ConfigError` for each passage that is in none of the texts, and so would protect nothing."""
    missing, seen = [*protect], set()
    for text in texts if missing else ():
        if text not in seen:
            seen.add(text)
            if not (missing := [passage for passage in missing if not protected_spans(passage, text)]):
                break
    if missing:
        problem = "no prompt or tool description of the agent holds {!r}; copy it from there, or remove it"
        raise ConfigError(*(f"playbook.protect: {problem.format(passage)}" for passage in missing))


def _folded(character: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", character).casefold()))
