"""Records the same conversations with each SDK and logger, beside the requests that the SDK sent.

    python -m venv .tools/sdks && .tools/sdks/bin/pip install -r tests/traces/recorded/requirements.txt
    cp tests/traces/recorded/package.json .tools/sdks && npm install --prefix .tools/sdks   # Node 22 or later
    .tools/sdks/bin/python tests/traces/recorded/record.py [APP-LOGGER...]

chat-legacy needs an environment of its own, with openai, httpx, opentelemetry-util-genai==0.4b0,
opentelemetry-instrumentation-openai-v2==2.4b0 and the file exporter. Record it by name from there.

The model and every collector are one loopback server, and each SDK's own telemetry is off.
"""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import apps
import loggers
import scenario

HERE = Path(__file__).parent
LOGGERS = {
    "chat": ["spans", "events", "no_content", "openinference", "langfuse", "langsmith"],
    "responses": ["spans", "openinference", "langfuse", "langsmith"],
    "agents": ["openinference", "langsmith", "own"],
    "agents_chat": ["openinference", "langsmith", "own"],
    "langchain": ["openinference", "langfuse", "langsmith"],
    "langchain_claude": ["openinference", "langfuse", "langsmith"],
    "adk": ["spans", "events", "legacy", "openinference", "langsmith"],
    "strands": ["spans", "legacy"],
    "vercel": ["4", "6", "7"],
}


def write(path, rows):
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def keep_on_loopback(url):
    os.environ.update(dict.fromkeys(["LANGSMITH_ENDPOINT", "LANGFUSE_BASE_URL", "OPENAI_BASE_URL"], url))
    os.environ.update(GOOGLE_API_KEY="none", DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")


def in_node(url, version):
    given = {"system": apps.INSTRUCTIONS, "schema": scenario.SCHEMA, "answer": scenario.ANSWER}
    given |= {"temperature": scenario.TEMPERATURE, "turns": scenario.TURNS}
    variables = os.environ | {"NODE_MODULES": sys.prefix}
    subprocess.run(["node", HERE / "vercel.mjs", version, url, json.dumps(given)], env=variables, check=True)
    return [json.loads(body) for _, body in scenario.received]


def in_python(url, app, logger):
    if app.startswith("agents"):  # it would send its traces to OpenAI
        __import__("agents").set_trace_processors([])
    with getattr(loggers, logger)(url, app, records := []) as (turn, hooks):
        ask = getattr(apps, app)(url, hooks)
        for session, question, rating in scenario.TURNS:
            with turn(session, rating):
                ask(session, question)
    return records


def record(name):
    app, logger = name.split("-")
    keep_on_loopback(url := scenario.serve())
    records = in_node(url, logger) if app == "vercel" else in_python(url, app, logger)
    write(HERE / "logs" / f"{name}.jsonl.gz", records)
    write(HERE / "sent" / f"{name}.jsonl.gz", scenario.sent)


if __name__ == "__main__":
    names = sys.argv[1:] or [f"{app}-{logger}" for app in LOGGERS for logger in LOGGERS[app]]
    if len(names) == 1:
        record(names[0])
    else:
        for name in names:  # a logger patches its SDK for the whole process
            subprocess.run([sys.executable, __file__, name], check=True)
