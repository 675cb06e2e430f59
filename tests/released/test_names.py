"""Every config key, flag, environment and Python name that a release documented is still offered."""

import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest

import clawloop


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.names.txt")), ids=lambda file: file.name)
def released(request):
    """`released("flag")` is the release's names of that kind."""
    lines = [line.split(" ", 1) for line in request.param.read_text(encoding="utf-8").splitlines()]
    assert {kind for kind, _ in lines} == {"config", "env", "flag", "python"}
    return lambda wanted: {name for kind, name in lines if kind == wanted}


def keys_in(node, definitions, key=""):
    """Each dotted key under a JSON Schema node, and `key=value` for each of its choices."""
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        # A definition is dropped once entered, since one may refer to itself.
        rest = {other: value for other, value in definitions.items() if other != name}
        yield from keys_in(definitions.get(name, {}), rest, key)
    for option in node.get("anyOf", []) + node.get("oneOf", []):
        yield from keys_in(option, definitions, key)
    yield from (f"{key}={choice}" for choice in node.get("enum", []))
    for name, child in node.get("properties", {}).items():
        child_key = f"{key}.{name}" if key else name
        yield child_key
        yield from keys_in(child, definitions, child_key)
    if isinstance(values := node.get("additionalProperties"), dict):
        yield from keys_in(values, definitions, f"{key}.*")


def test_config_keys_and_their_choices(released, cli):
    schema = json.loads(cli("schema").out)
    offered = set(keys_in(schema, schema["$defs"]))
    for rule in schema["allOf"]:
        env = rule["if"]["properties"]["env_type"]["const"]
        offered |= {f"[{env}] {key}" for key in keys_in(rule["then"], schema["$defs"])}
    assert released("config") - offered == set()


def test_environments(released):
    assert released("env") - clawloop.ENV_BUILDERS.keys() == set()


def test_flags(released, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    offered = set()
    for command in {name.split()[0] for name in released("flag")}:
        text = re.sub(r"\x1b\[[\d;]*m", "", cli(command, "--help").out)
        # Only a flag that opens a row counts, not one that a description mentions.
        offered |= {
            f"{command} {flag}"
            for flag in re.findall(r"^[│|* ]{1,8}(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
        }
    assert released("flag") - offered == set()


def is_offered(name):
    path, _, argument = name.removesuffix(")").partition("(")
    found = reduce(lambda parent, child: getattr(parent, child, None), path.split("."), clawloop)
    if found is None or path.partition(".")[0] not in clawloop.__all__:
        return False
    # A pydantic model's own signature lists its fields; the release listed its constructor's.
    return (
        not argument
        or argument in inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters
    )


def test_python_names_and_arguments(released):
    assert {name for name in released("python") if not is_offered(name)} == set()
