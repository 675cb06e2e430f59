"""Sends recorded spans to a real Phoenix on loopback, and saves its exports in phoenix/.

python -m venv .tools/phoenix
.tools/phoenix/bin/pip install arize-phoenix==20.26.1 opentelemetry-sdk==1.45.2
.tools/phoenix/bin/python tests/traces/recorded/through_phoenix.py
"""

import base64
import gzip
import json
import os
import re
import tempfile
import time
from pathlib import Path
from unittest.mock import AsyncMock, patch
from urllib.request import Request, urlopen

from scenario import TURNS

HERE = Path(__file__).parent
NAMES = [
    *(f"{app}-openinference" for app in ("chat", "agents", "langchain", "adk")),
    "chat-spans",
    "vercel-6",
]


def as_protobuf(line):
    from google.protobuf.json_format import Parse
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    def encoded(match):
        return f'{match[1]}"{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    text = re.sub(r'("(?:trace|span|parentSpan)Id":)"(\w+)"', encoded, line)
    return Parse(text, ExportTraceServiceRequest(), ignore_unknown_fields=True).SerializeToString()


def export(url, name):
    from phoenix.client import Client

    lines = gzip.decompress((HERE / "logs" / f"{name}.jsonl.gz").read_bytes()).decode().splitlines()
    lines = [line for line in lines if "resourceSpans" in json.loads(line)]
    headers = {"content-type": "application/x-protobuf", "x-project-name": name}
    for line in lines:
        urlopen(Request(f"{url}/v1/traces", as_protobuf(line), headers)).close()
    time.sleep(5)  # it stores spans in the background
    client = Client(base_url=url).spans
    spans = client.get_spans_dataframe(project_identifier=name)
    assert len(spans) == len(lines)
    roots = spans[spans["parent_id"].isna()].sort_values("start_time")["context.span_id"]
    for id, (_, _, (score, comment)) in zip(roots, TURNS, strict=True):
        client.add_span_annotation(
            span_id=id, annotation_name="thumb", score=score, explanation=comment, sync=True
        )
    (folder := HERE / "phoenix" / name).mkdir(parents=True, exist_ok=True)
    ratings = client.get_span_annotations_dataframe(spans_dataframe=spans, project_identifier=name)
    for file, table in {"spans": spans, "annotations": ratings}.items():
        table.to_csv(folder / f"{file}.csv.gz", compression={"method": "gzip", "mtime": 0})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            PHOENIX_WORKING_DIR=folder, PHOENIX_HOST="127.0.0.1", PHOENIX_TELEMETRY_ENABLED="false"
        )
        os.environ.update(PHOENIX_ALLOW_EXTERNAL_RESOURCES="false", PHOENIX_DISABLE_AGENT_ASSISTANT="true")
        import phoenix

        # Its gRPC port would listen on every interface.
        with patch("phoenix.server.app.GrpcServer", return_value=AsyncMock()):
            address = phoenix.launch_app().url.rstrip("/")
            for name in NAMES:
                export(address, name)
            phoenix.close_app()
