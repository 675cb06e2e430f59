"""Templates over columns. `{name}` is a column, `{{name}}` is that text itself, and other braces are text."""

import re
from collections.abc import Callable

_FIELD = re.compile(r"\{(\{\w[\w .\-/()?#]*\})\}|\{(\w[\w .\-/()?#]*)\}")


def columns_in(template: str) -> list[str]:
    return [column for _, column in _FIELD.findall(template) if column]


def fill(template: str, text_in: Callable[[str], str]) -> str:
    """One pass, so braces in a row's own text are never read as fields."""
    return _FIELD.sub(lambda field: field[1] or text_in(field[2]), template)
