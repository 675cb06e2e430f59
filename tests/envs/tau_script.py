"""A scripted agent and user for tau-bench that play a task's actions, each by its own side.

They keep no state: each line that they say carries the task's id and the next action's number.
"""

import json
import re

from clawloop.envs.taubench.config import import_tau2

_MARK = re.compile(r"@@(.+)@@(\d+)")


def load_scenarios(domain, split="base"):
    import_tau2(domain)
    from tau2.registry import registry

    return registry.get_tasks_loader(domain)(task_split_name=split)


def script_of(scenarios):
    """Plain data, by task id. A user knows its task by its instructions alone, so repeats are left out."""
    script = {}
    for instructions, scenario in {str(each.user_scenario): each for each in reversed(scenarios)}.items():
        criteria = scenario.evaluation_criteria
        script[scenario.id] = {
            "instructions": f"<scenario>\n{instructions}\n</scenario>",
            "actions": [
                action.model_dump(include={"requestor", "name", "arguments"})
                for action in criteria.actions or []
            ],
            "statements": criteria.communicate_info or [],
        }
    return script


def tool_call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": text}}


def play(script, body):
    """The next turn of the side that `body["model"]` names: agent or user."""
    side, messages = {"agent": "assistant", "user": "user"}[body["model"]], body["messages"]
    last = max(n for n, message in enumerate(messages) if message["role"] == "user")
    heard = messages[last]["content"]
    if side == "user" and "Goodbye" in heard:
        return "###STOP###"
    if mark := _MARK.search(heard):
        task_id, step = mark[1], int(mark[2])
    else:
        task_id, step = (
            next(k for k, task in script.items() if task["instructions"] in messages[0]["content"]),
            0,
        )
    step += sum(message["role"] == "tool" for message in messages[last:])
    actions = script[task_id]["actions"]
    if step < len(actions) and actions[step]["requestor"] == side:
        return {"tool_calls": [tool_call(actions[step]["name"], actions[step]["arguments"])]}
    if step == len(actions) and side == "assistant":
        return " ".join([*script[task_id]["statements"], "Goodbye."])
    return f"Over to you. @@{task_id}@@{step}"
