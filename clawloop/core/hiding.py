"""Keeping passwords and the values of environment variables out of text that is stored."""

import os
import re

_SHORTEST_VALUE = 8
"""The minimum length of a hidden value. A shorter one may be an ordinary word or number."""
_LOGIN = re.compile(r"""(://[^\s:/@"']{0,100}):(?!\$\{[^,}]*\}@)[^\s/"']{1,200}@(?=[\w\[$/])""")
_PARAMETER = re.compile(
    r"""([?&;](?:\w*password|passwd|pwd|\w*secret|\w*token|api[_-]?key|sig)=)(?!\$\{[^,}]*\})[^\s&;#"'}]+""",
    re.IGNORECASE,
)

_variables: set[str] = set()


def without_passwords(text: str) -> str:
    """Return `text` without the password of any URL in it. A `${…}` in place of one stays."""
    return _PARAMETER.sub(r"\1", _LOGIN.sub(r"\1@", text)) if "://" in text else text


def hide_variable(name: str) -> None:
    """Mark a variable's value to be hidden. This is process-wide, since errors come from anywhere."""
    _variables.add(name)


def hidden(text: str) -> str:
    """Return `text` with each noted variable's value as its `${oc.env:…}`, and with no password in a URL."""
    names = {value: name for name in [*_variables] if len(value := os.getenv(name, "")) >= _SHORTEST_VALUE}
    if names:
        values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        text = re.sub(values, lambda found: f"${{oc.env:{names[found[0]]}}}", text)
    return without_passwords(text)
