"""What the verdict on a dropped edit says."""

from types import SimpleNamespace as Stub

import pytest

from clawloop.learn.rules.findings import verdict_on
from clawloop.learn.rules.memory import Observation


@pytest.mark.parametrize(("with_it", "finding"), [(0.5, "unproven"), (0.25, "no gain"), (0.0, "no gain")])
def test_an_edit_that_scored_more_but_fixed_no_task_is_not_said_to_have_no_gain(with_it, finding):
    memory = Stub(observations=[Observation("task", 0, 0.25), Observation("task", 1, with_it)])
    evidence = Stub(active=set(), tasks_broken_by=lambda edit: [], tasks_that_need=lambda edit: [])
    verdict = verdict_on(0, evidence, memory, Stub(stores_prompts=True), kept=False)
    assert (verdict.finding, verdict.seen.reward_on) == (finding, with_it)
