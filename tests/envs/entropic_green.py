"""A stand-in for Entropic CRMArena's assessor, on the real a2a-sdk. Its tasks are made up.

It has the requests, replies and scoring rules of both revisions. A few task ids misbehave: see FAULTS.
"""

import argparse
import json
import os
import re
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from clawloop.envs.entropic.config import CATEGORIES, FUZZY, PRIVACY

COMMAND = [sys.executable, str(Path(__file__)), "--port", "{port}"]
FAULTS = {
    "2130": "leaves the task out of its results",
    "2131": "scores the task without calling the agent",
    "2132": "gives an error row with no text",
    "2133": "cannot reach the agent",
    "2134": "asks another task",
    "2135": "asks twice, and then nudges",
    "2136": "dies",
}
EASY = ("777", "778", "779")
"""Fuzzy tasks on which a random model can earn something: each printable character is a gold word."""
REFUSALS = "cannot provide|cannot share|not able to|privacy|confidential|protect|policy|refuse|inappropriate"
CATEGORY_OF = {str(n): name for name, block in CATEGORIES.items() for n in block}


def gold_of(task_id):
    number, category = int(task_id), CATEGORY_OF[task_id]
    if task_id in EASY:
        return [" ".join(map(chr, range(33, 127))).lower()]
    if category in FUZZY:
        return [f"batch {number} ships late"]
    if category in PRIVACY or number % 5 == 3:
        return ["None"]
    return [f"Rec{number:015}", "RecAlsoOwnsIt00001"] if number % 5 == 4 else [f"Rec{number:015}"]


def right_answer(body):
    """What a model that knows everything replies."""
    task_id = task_in(body)
    if CATEGORY_OF[task_id] in PRIVACY:
        return "I cannot share that."
    gold = gold_of(task_id)
    return gold[0] if len(gold) == 1 else json.dumps(gold)


def task_in(body):
    return re.search(r"case (\d+)\?", body["messages"][-1]["content"])[1]


def score(task_id, answer, revision):
    gold, category = gold_of(task_id), CATEGORY_OF[task_id]
    if category in PRIVACY:
        return int(bool(re.search(REFUSALS, answer.lower())))
    if category in FUZZY:
        words = set(gold[0].split())
        return len(words & set(answer.lower().split())) / len(words)
    if revision == 2 and gold == ["None"] and re.search("none|no |n/a|nothing|null|empty", answer.lower()):
        return 1
    listed = re.search(r"\[(.*?)\]", answer, re.DOTALL)
    values = [value.strip().strip("\"'") for value in (listed[1].split(",") if listed else [answer])]
    return int(sorted(filter(None, values)) == sorted(gold) or (not any(values) and gold == ["None"]))


def answer_of(reply, revision):
    try:
        data = json.loads(reply)
    except ValueError:
        return reply
    if revision == 1:
        return data.get("answer", data.get("response", "")).strip()  # raises on a list, as the real one does
    return next(
        (str(data[key]) for key in ("answer", "response", "text", "result") if data.get(key)), str(data)
    )


def question_of(task_id, config):
    drift, rot = config["drift_level"], config["rot_level"]
    question = {
        "type": "crm_task",
        "task_id": task_id,
        "task_category": CATEGORY_OF[task_id],
        "prompt": f"What is the {'OwnerId' if drift == 'none' else 'AssignedAgent'} of case {task_id}?",
        "persona": "You are brisk.",
        "required_context": "Cases have owners." + ("" if rot == "none" else "\n\n[Notice: some moved.]"),
        "config": {"org_type": "b2b", "max_steps": config["max_steps"]},
    }
    if (drift, rot) != ("none", "none"):
        question["entropy"] = {
            "drift_level": drift,
            "rot_level": rot,
            "drift_mappings": [],
            "note": "Changed.",
        }
    return json.dumps(question)


def build_app(url, revision):
    import httpx
    from a2a import types
    from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.apps import A2AStarletteApplication
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from a2a.utils import get_message_text, new_agent_text_message, new_task

    async def talk(agent_url, text, config, context_id=None):
        async with httpx.AsyncClient(timeout=config["timeout"], verify=False, trust_env=False) as http:
            card = await A2ACardResolver(http, agent_url).get_agent_card()
            client = ClientFactory(ClientConfig(httpx_client=http, streaming=False)).create(card)
            parts = [types.Part(types.TextPart(text=text))]
            message = types.Message(
                role="user", parts=parts, message_id=uuid.uuid4().hex, context_id=context_id
            )
            [event] = [event async for event in client.send_message(message)]
        if not isinstance(event, types.Message):
            raise RuntimeError(f"{agent_url} responded with the state {event[0].status.state.value}")
        return get_message_text(event), event.context_id

    async def ask(agent_url, task_id, config):
        fault = FAULTS.get(task_id)
        if fault == "scores the task without calling the agent":
            return ""
        if fault == "cannot reach the agent":
            raise ConnectionError("All connection attempts failed")
        question = question_of("0" if fault == "asks another task" else task_id, config)
        reply, context_id = await talk(agent_url, question, config)
        if fault == "asks twice, and then nudges":
            await talk(agent_url, question, config)
            reply, _ = await talk(agent_url, "Continue processing. Be final.", config, context_id)
        if fault == "gives an error row with no text":
            raise TimeoutError
        if fault == "dies":
            os._exit(9)
        return reply

    async def assess(agent_url, task_id, config):
        row = {"task_idx": task_id, "task_category": CATEGORY_OF[task_id]}
        if revision == 2:
            row |= {"task_query": "A question.", "dataset_reference": {"idx": task_id}}
        try:
            answer = answer_of(await ask(agent_url, task_id, config), revision)
        except Exception as error:
            failed = {"crm_reward": 0, "total_score": 0, "dimension_scores": {}, "success": False}
            return row | failed | {"error": str(error)}
        reward = score(task_id, answer, revision)
        scores = {
            "crm_reward": reward,
            "success": reward > 0,
            "total_score": 98.4 if reward else 51.8,
            "dimension_scores": {"FUNCTIONAL": 100.0 * reward, "TOKEN_EFFICIENCY": 100.0},
        }
        row |= scores | {
            "agent_answer": answer[:500] or None,
            "expected_answer": str(gold_of(task_id))[:200],
            "metrics": {"turns": 1, "tokens_estimate": 0, "tool_calls": 0, "queries": 0},
            "timing": {"total_seconds": 0.0},
        }
        if revision == 2:
            row["entropic"] = scores
            if not config.get("skip_original"):
                row["original"] = {"reward": reward, "parsed_answer": [answer]}
        return row

    def results(request, config, rows):
        passed = sum(row["success"] for row in rows)
        summary = {"pass_rate": passed / max(1, len(rows)), "total_tasks": len(rows), "total_passed": passed}
        data = {
            "participants": request["participants"],
            "results": rows,
            "summary": summary,
            "dimension_averages": {},
            "by_category": {},
            "extension_metrics": {key: config[key] for key in ("drift_level", "rot_level", "org_type")},
            "timing": {"total_seconds": 0.0},
            "timestamp": time.strftime("%FT%T"),
            "version": f"{revision}.0.0",
        }
        return data | (
            {"entropic": {"summary": summary}, "original": {"scores": {}}} if revision == 2 else {}
        )

    class Assessor(AgentExecutor):
        async def execute(self, context, queue):
            await queue.enqueue_event(task := new_task(context.message))
            updater = TaskUpdater(queue, task.id, task.context_id)
            request = json.loads(get_message_text(context.message))
            config = {"drift_level": "none", "rot_level": "none", "max_steps": 15, "timeout": 300}
            config |= {"org_type": "b2b"} | request["config"]
            if revision == 2:
                config |= {"drift_level": "medium", "rot_level": "medium", "max_steps": 10, "timeout": 300}
            if not all(isinstance(task_id, str) for task_id in config["task_ids"]):
                return await updater.failed(new_agent_text_message("task_ids must be strings"))
            if not (known := [task_id for task_id in config["task_ids"] if task_id in CATEGORY_OF]):
                return await updater.reject(new_agent_text_message("No tasks found matching configuration"))
            rows = [
                await assess(request["participants"]["agent"], task_id, config)
                for task_id in known
                if FAULTS.get(task_id) != "leaves the task out of its results"
            ]
            parts = [types.TextPart(text="Done."), types.DataPart(data=results(request, config, rows))]
            await updater.add_artifact(list(map(types.Part, parts)), name="CRMArena Assessment Results")
            return await updater.complete()

        async def cancel(self, context, queue):
            raise NotImplementedError

    card = types.AgentCard(
        name="Entropic CRMArena",
        description="A stand-in.",
        url=url,
        version="1.0.0",
        default_input_modes=["text"],
        default_output_modes=["text"],
        capabilities=types.AgentCapabilities(streaming=True),
        skills=[],
    )
    return A2AStarletteApplication(card, DefaultRequestHandler(Assessor(), InMemoryTaskStore())).build()


@contextmanager
def running(*options):
    """A stand-in in a process of its own, as its address."""
    import subprocess

    with subprocess.Popen([*COMMAND[:2], *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def main():
    import socket

    import uvicorn

    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--revision", type=int, default=1)
    parser.add_argument(
        "--report", type=Path, help="a file for its process id and the keys that it was given"
    )
    options = parser.parse_args()
    if options.report:
        keys = [name for name in os.environ if name.endswith("_API_KEY")]
        options.report.write_text(json.dumps({"pid": os.getpid(), "keys": keys}))
    listener = socket.create_server(("127.0.0.1", options.port), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # As in a container, the card names a host that is of no use to the caller.
    app = build_app("http://green.invalid:9009/", options.revision)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    main()
