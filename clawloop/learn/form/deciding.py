"""The tasks whose outcome a short list of labels settles, whatever else the agent learns."""

from collections.abc import Sequence

from clawloop.agent.examples import asking
from clawloop.agent.policy import Policy
from clawloop.core.task import Task
from clawloop.learn.form.inference import right_reply


def is_decided(task: Task, policy: Policy) -> bool:
    """Return whether the task's reply is held to one label, or to several that are all wrong."""
    if not (policy.form and policy.form.is_short_list and policy.form.labels and (chat := asking(task))):
        return False
    form, reply = policy.form_for(chat, task.id), right_reply(task)
    return bool(form and (len(form.labels) == 1 or (reply and not form.allows(reply))))


def undecided(tasks: Sequence[Task], policy: Policy) -> Sequence[Task]:
    """Return the tasks on which other weights could score differently, or all if there are none."""
    return [task for task in tasks if not is_decided(task, policy)] or tasks
