"""The Prometheus metrics at /metrics. Counters restart with the process; the rest comes from the status."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from clawloop.runs.versions import label_of
from clawloop.traces.turns import LiveTurn

SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)


class ServerMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "clawloop_requests",
            "Chat and embeddings requests.",
            ["api", "version", "outcome"],
            registry=registry,
        )
        self._seconds = Histogram(
            "clawloop_request_seconds", "Time to a reply's end.", ["api"], buckets=SECONDS, registry=registry
        )
        self._tokens = Counter(
            "clawloop_tokens", "Tokens of served replies.", ["version", "kind"], registry=registry
        )
        self.feedback = Histogram(
            "clawloop_feedback_reward", "Rewards sent as feedback.", buckets=(0, 0.5, 1), registry=registry
        )

    @contextmanager
    def request(self, api: str, turn: LiveTurn) -> Iterator[None]:
        started, version = time.monotonic(), label_of(turn.version)
        try:
            yield
        finally:
            self._requests.labels(api, version, "ok" if turn.reply else "error").inc()
            self._seconds.labels(api).observe(time.monotonic() - started)
            usage = turn.usage if isinstance(turn.usage, dict) else {}
            for kind, key in (("input", "prompt_tokens"), ("output", "completion_tokens")):
                if isinstance(count := usage.get(key), int) and 0 < count < 2**53:
                    self._tokens.labels(version, kind).inc(count)

    def response(self, status: dict[str, Any]) -> web.Response:
        body = generate_latest(self._registry) + generate_latest(_Status(status))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@dataclass
class _Status:
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        status, candidate = self.status, self.status["candidate"]
        for name, meaning, value in (
            ("steps", "Learning steps.", status["steps"]),
            ("learning_calls", "Model calls made for learning.", status["usage"]["calls"]),
            ("unrecorded_requests", "Requests that could not be stored.", status["unrecorded_requests"]),
        ):
            yield CounterMetricFamily(f"clawloop_{name}", meaning, value)
        rejected = sum(each["stage"] == "rejected" for each in status["versions"])
        for name, meaning, value in (
            ("version", "The active version.", status["version"]),
            ("candidate_version", "The version that waits.", candidate and candidate["version"]),
            ("rejected_versions", "Candidates that were turned down.", rejected),
            ("waiting_samples", "Rated conversations that wait for a step.", status["waiting_samples"]),
        ):
            yield GaugeMetricFamily(f"clawloop_{name}", meaning, value)
        for name, meaning, gain in (
            ("live_gain", "Reward over the holdout, with its 95% interval.", status["live_gain"]),
            (
                "canary_gain",
                "The canary's reward over the active version.",
                candidate and candidate["gain"],
            ),
        ):
            family = GaugeMetricFamily(f"clawloop_{name}", meaning, labels=["estimate"])
            for estimate in ("mean", "low", "high") if gain and gain["mean"] is not None else ():
                family.add_metric([estimate], gain[estimate])
            yield family
