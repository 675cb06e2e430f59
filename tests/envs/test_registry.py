import subprocess
import sys
from pathlib import Path

import pytest

from clawloop import ENV_BUILDERS, Needs, TrainConfig, register_env
from clawloop.core.errors import ConfigError
from clawloop.envs.registry import env_names, find_builder, spec_of
from clawloop.launch.validation import set_up


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    Path("plugin_env.py").write_text("def build(config, llm_clients): ...")
    Path("plugin-1.0.dist-info").mkdir()
    Path("plugin-1.0.dist-info/METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    Path("plugin-1.0.dist-info/entry_points.txt").write_text("[clawloop.envs]\nplugged = plugin_env:build\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    del sys.modules["plugin_env"]


@pytest.mark.usefixtures("plugin")
def test_entry_points_and_references_are_found_without_changing_the_registry():
    assert find_builder("plugged") is find_builder("plugin_env:build")
    assert "plugged" in env_names()
    assert "plugged" not in ENV_BUILDERS


def test_a_bare_builder_inherits_nothing_from_the_one_it_replaces():
    build = register_env("mine", dry_run_safe=True)(lambda config, clients: None)
    assert ENV_BUILDERS["mine"] is build
    assert spec_of(find_builder("mine")).dry_run_safe
    ENV_BUILDERS["mine"] = lambda config, clients: None
    assert not spec_of(find_builder("mine")).dry_run_safe


def test_a_builder_under_a_second_name_leaves_the_first_as_it_was():
    register_env("safe_waa", dry_run_safe=True)(ENV_BUILDERS["waa"])
    assert [spec_of(ENV_BUILDERS[name]).dry_run_safe for name in ("waa", "safe_waa")] == [False, True]
    assert ENV_BUILDERS["safe_waa"].__doc__ == ENV_BUILDERS["waa"].__doc__


@pytest.mark.slow
def test_a_built_in_loads_on_first_use_and_never_undoes_a_replacement():
    script = """
import sys
from clawloop import ENV_BUILDERS
assert "waa" in ENV_BUILDERS and "math" in sorted(ENV_BUILDERS)
assert not {"clawloop.envs.waa", "clawloop.envs.math"} & sys.modules.keys()
ENV_BUILDERS["waa"] = print
import clawloop.envs.waa
assert ENV_BUILDERS["waa"] is print
assert ENV_BUILDERS["math"].env_spec is sys.modules["clawloop.envs.math"].build.env_spec
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def needs_with(name="mine", **arguments):
    register_env(name, **arguments)(lambda config, clients: None)
    clients = {role: {"model": "m"} for role in ("task", "judge")}
    return set_up(TrainConfig(env_type="mine", llm_clients=clients)).needs


@pytest.mark.parametrize(
    "arguments", [{"roles": ["judge"]}, {"needs": Needs(["judge"])}, {"needs": lambda _: Needs(["judge"])}]
)
def test_needs_are_roles_a_value_or_a_function(arguments):
    assert needs_with(**arguments) == Needs(["judge"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": print}, "the name is missing"),
        ({"config_model": dict}, "must be a pydantic model"),
        ({"roles": "judge"}, "roles must be a list"),
        ({"roles": ["critic"]}, "roles must be a list"),
        ({"roles": ["judge"], "needs": Needs()}, "both roles and needs"),
        ({"needs": {"trials": 2}}, "needs of mine are a dict"),
        ({"needs": lambda env_config: env_config["trials"]}, "needs function of mine failed"),
    ],
)
def test_a_bad_registration_says_what_to_write(arguments, message):
    with pytest.raises(ConfigError, match=message):
        needs_with(**arguments)
