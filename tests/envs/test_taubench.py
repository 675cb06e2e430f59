"""The parts of the taubench environment that need no tau2."""

import copy
import importlib.util
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from clawloop import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.envs.taubench.config import import_tau2
from clawloop.envs.taubench.table import CopyOnWriteTable, read_only
from clawloop.launch.validation import set_up


class Order(BaseModel):
    items: list[int]


ORDERS = {key: Order(items=[1]) for key in "ab"}
EDITS = {
    "append": lambda table, key: key in table and table[key].items.append(1),
    "shorten": lambda table, key: key in table and table.get(key).items.__delitem__(slice(-1, None)),
    "append to all": lambda table, key: [order.items.append(1) for order in table.values()],
    "clear one by search": lambda table, key: [o.items.clear() for k, o in table.items() if k == key],
    "replace": lambda table, key: table.__setitem__(key, Order(items=[1])),
    "remove": lambda table, key: (order := table.pop(key, None)) and order.items.clear(),
    "default": lambda table, key: table.setdefault(key, Order(items=[])).items.append(1),
}
edits = st.lists(st.tuples(st.sampled_from(list(EDITS)), st.sampled_from("abc")), max_size=4)


def edited(table, steps):
    for name, key in steps:
        EDITS[name](table, key)
    return table


@given(edits, edits)
def test_tables_have_equal_changes_only_if_full_copies_would_be_equal(first, second):
    tables = [edited(CopyOnWriteTable(ORDERS), steps) for steps in (first, second)]
    copies = [edited(copy.deepcopy(ORDERS), steps) for steps in (first, second)]
    assert tables == copies
    assert (tables[0].changes() == tables[1].changes()) == (copies[0] == copies[1])
    assert [order.items for order in ORDERS.values()] == [[1], [1]]


def test_a_change_that_is_undone_is_none_and_a_search_copies_nothing():
    table = edited(CopyOnWriteTable(ORDERS), [("append", "a"), ("shorten", "a")])
    assert table.changes() == {}
    with read_only():
        assert [order is ORDERS[key] for key, order in table.items()] == [False, True]


def setup_of(**env_config):
    return set_up(
        TrainConfig(env_type="taubench", env_config=env_config, llm_clients={"task": {"model": "m"}})
    )


def test_the_plan_knows_its_tasks_and_trials():
    setup = setup_of(task_ids=[3, "3", "[a]b|c"], num_trials=4)
    assert setup.env_config.task_ids == ["3", "[a]b|c"]
    assert (setup.needs.tasks, setup.needs.trials) == (2, 4)
    assert [setup_of(domain="airline", num_tasks=n).needs.tasks for n in (20, 99)] == [20, 50]


@pytest.mark.parametrize("ids", [[], [True], [1.5], "1,2"])
def test_bad_task_ids_are_refused(ids):
    with pytest.raises(ConfigError, match=r"env_config\.task_ids"):
        setup_of(task_ids=ids)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install .*\[taubench\]") as caught:
        import_tau2("retail")
    assert "tau2" not in str(caught.value)


def test_the_unrelated_package_of_the_same_name_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "tau2").mkdir()
    (tmp_path / "tau2" / "__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tau2", raising=False)
    with pytest.raises(ConfigError, match="unrelated package"):
        import_tau2("retail")
