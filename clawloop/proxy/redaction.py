"""Taking keys and tokens out of traffic before it is stored or shown to another model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

MARK = "[redacted]"
SHORTEST_SECRET = 6
"""A shorter key is a placeholder like "none", and replacing it would damage ordinary text."""

_NAME = (
    r"(?:api[_ -]?key|access[_-]?key|private[_-]?key|secret(?:[_-]?key)?|token|password|passwd|passphrase)"
)
_SECRET_NAME = re.compile(rf"(?:{_NAME}|authorization|cookie)$", re.IGNORECASE)
_ATTACHMENT = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]*")
_BY_SHAPE = re.compile(
    r"""
      -----BEGIN\ [A-Z ]{0,30}PRIVATE\ KEY[A-Z ]{0,10}----- (?:[\w+/=\s:,]|\\[nr]|-(?!-))*+
      (?:-----END[A-Z ]{0,50}-----)?
    | (?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))(?:
          (?:sk|rk|xai|pplx|nvapi|tvly|glpat|pypi|xox[a-z]|xapp)-[\w-]{16,}
        | (?:[sr]k_(?:live|test)|gh[pousr]|github_pat|whsec)_\w{16,}
        | (?:hf|gsk|npm|r8)_[A-Za-z0-9]{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}
        | (?:AIza|ya29\.)[\w-]{30,}
        | eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*
    )""",
    re.VERBOSE | re.ASCII,
)
# Each keeps its first group, and stops short of quotes, so that JSON inside a string stays valid.
_BY_PLACE = re.compile(
    rf"""
      (\bbearer\ +)(?=[\w.~+/=-]{{0,200}}[\d_=-]|[\w.~+/=-]{{20}})[\w.~+/=-]{{8,}}
    | (authorization[\\"']{{0,2}}:\ ?[\\"']{{0,2}}(?:basic|token|bearer)\ )[\w.~+/=-]+
    | (://[^\s:/@"']{{0,100}}:)[^\s/@"'\\]{{1,200}}(?=@)
    | ({_NAME}[\\"']{{0,2}}\ {{0,3}}[:=]\ {{0,3}}\\?["'])[^"'\\\n]{{4,}}
    | ({_NAME}(?:=|(?:\ {{0,3}}[:=]\ {{0,3}}|\ is\ )(?=[^\s"'\\]{{0,200}}\d)))[^\s"'\\,;&()]{{6,}}+(?!\()
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def redact(value: Any, known: Iterable[str] = ()) -> Any:
    """A copy of JSON data without the `known` secrets, nor anything shaped or labelled like one."""
    secrets = sorted({secret for secret in known if len(secret) >= SHORTEST_SECRET}, key=len, reverse=True)

    def clean(item: Any, name: str = "") -> Any:
        if isinstance(item, dict):
            return {clean(key): clean(each, key) for key, each in item.items()}
        if isinstance(item, list):
            return [clean(each) for each in item]
        if not isinstance(item, str) or _ATTACHMENT.fullmatch(item):
            return item
        return MARK if item and _SECRET_NAME.search(name) else _redact_text(item, secrets)

    return clean(value)


def _redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MARK)
    text = _BY_SHAPE.sub(MARK, text)
    text = _BY_PLACE.sub(lambda found: found[found.lastindex or 0] + MARK, text)
    return text if text.isascii() else text.encode(errors="replace").decode()  # no half surrogates


def secrets_among(named: Mapping[str, str]) -> list[str]:
    """The values of those headers or variables whose names say that they are secret."""
    return [value.removeprefix("Bearer ") for name, value in named.items() if is_secret_name(name)]


def is_secret_name(name: str) -> bool:
    return name.lower().endswith(("key", "token", "secret", "password", "authorization", "cookie"))
