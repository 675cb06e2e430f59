"""Settings that would serve a finished run better. Judged from its train tasks, with no model call."""

from collections.abc import Iterator, Sequence
from statistics import fmean, mode

from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.learn.examples.learner import nearest_examples
from clawloop.learn.plan import Plan
from clawloop.measure.intervals import sign_flip_z
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import read_records
from clawloop.runs.layout import EPISODES

SMALL_TEST = 50
"""On fewer tasks, a gain's interval is seldom narrower than 0.15 on each side."""
CLEAR_LEAD, CLEAR_Z = 0.1, 2.0
MAX_INDEXED, MAX_CHECKED = 10_000, 300


def advice_for(plan: Plan, run: RunDir, train: Sequence[Task], *, can_fold: bool) -> Iterator[str]:
    config = plan.config
    if plan.needs.examples and not config.playbook.nearest_examples:
        yield from _advise_nearest(train[:MAX_INDEXED], run)
    tested, total = plan.tested, sum(plan.sizes.values())
    if can_fold and not config.splits.folds and 0 < tested < min(SMALL_TEST, total / 2):
        yield f"splits.folds=5 in place of splits.test would measure on all {total:,} tasks, not {tested}"


def _advise_nearest(train: Sequence[Task], run: RunDir) -> Iterator[str]:
    """Compare the agent with copying the answer of the nearest other train task."""
    if (nearest := nearest_examples(clusters_of(train), k=1)) is None:
        return
    examples = {example.task_id: example.messages for example in nearest.examples}
    answers = [turns[-1]["content"] for turns in examples.values()]
    if len(set(answers)) > (1 - CLEAR_LEAD) * len(answers):
        return
    episodes = (record for _, record in read_records(run.path / EPISODES) if not record.get("by_teacher"))
    rewards = {
        e["task_id"]: e["reward"] for e in episodes if e["task_id"] in examples and e["reward"] is not None
    }
    compared_with = "the agent's"
    if not rewards:
        commonest, compared_with = mode(answers), "the commonest answer"
        rewards = {task_id: float(turns[-1]["content"] == commonest) for task_id, turns in examples.items()}
    copied, own = [], []
    for task_id, reward in list(rewards.items())[-MAX_CHECKED:]:
        *question, answer = examples[task_id]
        copied.append(any(each.messages[-1] == answer for each in nearest.choose(question, task_id)))
        own.append(reward)
    leads = [theirs - ours for theirs, ours in zip(copied, own, strict=True)]
    if fmean(leads) >= CLEAR_LEAD and sign_flip_z(leads) >= CLEAR_Z:
        yield (
            f"playbook.nearest_examples=4 is likely to help: on {len(leads)} train tasks, the most similar "
            f"task's answer scores {fmean(copied):.2f}, and {compared_with} {fmean(own):.2f}"
        )
