import sys
from pathlib import Path

import pytest

from clawloop import ENV_BUILDERS, register_env
from clawloop.envs.registry import env_names, find_builder, spec_of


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
