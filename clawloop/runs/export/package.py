"""A policy as a Python package: its data, and copies of the very modules that apply it here."""

import keyword
import re
import sys
from dataclasses import replace
from pathlib import Path

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError
from clawloop.runs.stored import to_json

_ROOT = Path(__file__).parents[2]
_INIT = Path(__file__).parent / "template" / "init.py"
_IMPORT = re.compile(r"^from clawloop\.(\w+)\.(\w+) import", re.MULTILINE)


def check_package_name(name: str) -> None:
    if not name.isidentifier() or keyword.iskeyword(name) or name in sys.stdlib_module_names:
        raise ConfigError(
            f"--output: Python cannot import a package named {name!r}; use a name like my_agent"
        )


def write_package(policy: Policy, folder: Path) -> None:
    folder.mkdir()
    (folder / "agent.json").write_bytes(to_json(replace(policy, weights=None)))
    _copy_module(_INIT, folder / "__init__.py")


def _copy_module(source: Path, target: Path) -> None:
    """Copy it with all that it imports from clawloop, side by side."""
    text = source.read_text(encoding="utf-8")
    target.write_text(_IMPORT.sub(r"from .\2 import", text), encoding="utf-8")
    for package, module in _IMPORT.findall(text):
        if not (copy := target.with_name(f"{module}.py")).exists():
            _copy_module(_ROOT / package / copy.name, copy)
