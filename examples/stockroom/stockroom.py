"""A task of two turns: look a count up with a tool, then report it. It has no training code."""

import re
from random import Random

from clawloop import Outcome, Task

COLOURS = "red blue green black white yellow brown pink grey orange"
GOODS = "hats cups pens bags lamps chairs socks plates boxes towels coats bowls shirts kites ropes tents"

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": PARAMETERS}}]
COUNT_MUGS = {"name": "count", "arguments": '{"item": "purple mugs"}'}
EARLIER = [  # with no exchange to copy, the 135M model never writes a call, and so has nothing to learn from
    {"role": "user", "content": "How many purple mugs do we have?"},
    {"role": "assistant", "tool_calls": [{"id": "call00000", "type": "function", "function": COUNT_MUGS}]},
    {"role": "tool", "tool_call_id": "call00000", "content": "7"},
    {"role": "assistant", "content": "We have 7."},
]


class Stockroom:
    async def run_episode(self, task, agent):
        history = [*EARLIER, {"role": "user", "content": f"How many {task.input} do we have?"}]
        reply = await agent.chat(history, TOOLS)
        if not reply.tool_calls:
            return Outcome(0, "Call the count tool first.")
        call = reply.tool_calls[0]
        if (call.name, call.arguments) != ("count", {"item": task.input}):
            return Outcome(0.2, f"Call count with the item {task.input!r}.")
        history += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": str(task.answer)}]
        reply = await agent.chat(history, TOOLS)
        is_right = re.findall(r"\d+", reply.content) == [str(task.answer)]
        return Outcome(1) if is_right else Outcome(0.5, "Report the tool's number, and no other.")


def build(config, llm_clients):
    stock = {f"{c} {g}": Random(c + g).randint(10, 99) for c in COLOURS.split() for g in GOODS.split()}
    return Stockroom(), [Task(item, item, count) for item, count in stock.items()]
