"""Taking keys and tokens out of traffic before it is stored or shown to another model."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from clawloop.config.secrets import MARK, SHORTEST_SECRET
from clawloop.core.messages import storable
from clawloop.core.sensitive import credential_spans, spliced

_SECRET_FIELD = re.compile(
    r"((api|access|private|secret)[_-]?key|secret|token|passw(or)?d|passphrase|authorization|cookie)$",
    re.IGNORECASE,
)
_ATTACHMENT = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]*+", re.ASCII)


def redact(value: Any, known: Iterable[str] = ()) -> Any:
    """Return a copy of JSON data without the `known` secrets, nor anything shaped or labelled like one."""
    return redactor(known)(value)


def redactor(known: Iterable[str]) -> Callable[[Any], Any]:
    """Return `redact` for these secrets. It searches a text once, however often that comes."""
    secrets = sorted({secret for secret in known if len(secret) >= SHORTEST_SECRET}, key=len, reverse=True)
    texts: dict[str, str] = {}

    def clean(item: Any, name: str = "") -> Any:
        if isinstance(item, dict):
            return {clean(key): clean(each, key) for key, each in item.items()}
        if isinstance(item, list):
            return [clean(each) for each in item]
        if not isinstance(item, str) or _ATTACHMENT.fullmatch(item):
            return item
        if item and _SECRET_FIELD.search(name):
            return MARK
        if item not in texts:
            texts[item] = _redact_text(item, secrets)
        return texts[item]

    return clean


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    """Return the values of those environment variables whose names say that they are secret."""
    endings = ("KEY", "TOKEN", "SECRET", "PASSWORD")
    return [value for name, value in variables.items() if name.upper().endswith(endings)]


def _redact_text(text: str, secrets: list[str]) -> str:
    text = storable(text)
    for secret in secrets:
        text = text.replace(secret, MARK)
    return spliced(text, [(start, end, MARK) for start, end in credential_spans(text)])
