"""The health, feedback, metrics and admin routes of `serve`."""

from aiohttp import web

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import RunFailed
from clawloop.core.messages import Json, shorten
from clawloop.proxy.server import Route, json_response
from clawloop.proxy.wire import ApiError, malformed, parse_object
from clawloop.serve.background import Background
from clawloop.serve.metrics import ServerMetrics
from clawloop.serve.recording import Recorder
from clawloop.serve.trainer import LiveTrainer
from clawloop.traces import turns
from clawloop.traces.redaction import redact

MAX_FEEDBACK_CHARS = 20_000


def admin_routes(
    trainer: LiveTrainer, learning: Background, recorder: Recorder, metrics: ServerMetrics, token: str
) -> list[Route]:
    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def feedback(request: web.Request) -> web.Response:
        body = parse_object(await request.read())
        id, reward, text = body.get("id"), body.get("reward"), body.get("text")
        if not (id and isinstance(id, str) and id.isascii()):
            raise malformed("id must be the id of a completion")
        if isinstance(reward, bool) or not isinstance(reward, int | float) or not 0 <= reward <= 1:
            raise malformed("reward must be a number from 0 to 1")
        if not isinstance(text, str | None):
            raise malformed("text must be a string")
        text = shorten(await in_thread(redact, text or "", recorder.secrets_of(request)), MAX_FEEDBACK_CHARS)
        await recorder.settled(id)
        try:
            await trainer.directory.store.run(turns.give_feedback, id, reward, text)
        except RunFailed as error:
            raise ApiError(503, "not_stored", str(error)) from None
        metrics.feedback.observe(reward)
        if trainer.directory.versions.candidate:
            await learning.run(trainer.review_canary())
        return json_response({"status": "ok", "id": id})

    async def train_step(request: web.Request) -> web.Response:
        parse_object(await request.read() or b"{}")
        return json_response(await learning.run(trainer.step()))

    async def rollback(request: web.Request) -> web.Response:
        return json_response(await learning.run(trainer.roll_back(await _version_in(request))))

    async def approve(request: web.Request) -> web.Response:
        return json_response(await learning.run(trainer.approve(await _version_in(request))))

    async def state() -> Json:
        return await learning.run(trainer.status()) | {"unrecorded_requests": recorder.failures}

    async def status(request: web.Request) -> web.Response:
        return json_response(await state())

    async def scrape(request: web.Request) -> web.Response:
        return metrics.response(await state())

    keys = [token]
    return [
        Route("GET", "/health", health),
        Route("POST", "/v1/feedback", feedback, keys),
        Route("POST", "/v1/admin/train_step", train_step, keys),
        Route("POST", "/v1/admin/rollback", rollback, keys),
        Route("POST", "/v1/admin/approve", approve, keys),
        Route("GET", "/v1/admin/status", status, keys),
        Route("GET", "/metrics", scrape, keys),
    ]


async def _version_in(request: web.Request) -> int | None:
    number = parse_object(await request.read() or b"{}").get("version")
    if number is not None and type(number) is not int:
        raise malformed("version must be a whole number")
    return number
