"""Reading restored files, and comparing today's output with them."""

import json
from pathlib import Path


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def fields_of(released, today):
    """`today` without the fields that were added since the release, so that the two can be compared."""
    if isinstance(released, dict) and isinstance(today, dict):
        return {key: fields_of(released[key], value) for key, value in today.items() if key in released}
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return list(map(fields_of, released, today))
    return today


def assert_same_result(released, today):
    """A run's directory is given as it was named on the command line, and its advice is today's."""
    free = dict.fromkeys(("run_dir", "advice"))
    assert fields_of(released, today) | free == released | free
