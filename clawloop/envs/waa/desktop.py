"""The routes of the server in a WAA VM, and of the side server that scores its tasks."""

import asyncio
import base64
import io
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import PureWindowsPath
from typing import NamedTuple

import aiohttp
from PIL import Image, UnidentifiedImageError
from yarl import URL

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import EpisodeError
from clawloop.core.messages import Json
from clawloop.envs.remote.http import (
    BadReply,
    Http,
    Response,
    ServerError,
    field_of,
    number_in,
    quote,
    retrying,
)
from clawloop.envs.remote.pool import Checks, Server
from clawloop.envs.waa.actions import Size
from clawloop.envs.waa.config import WAAConfig
from clawloop.envs.waa.tasks import Command, Download, SetupStep, Sleep
from clawloop.llm.protocol import TransientError, Unreachable

MAX_PIXELS = 2**26


class Screenshot(NamedTuple):
    png: bytes
    size: Size
    original: Size

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def read_screenshot(png: bytes, max_side: int) -> Screenshot:
    """Return a PNG scaled to `max_side`. Decodes all of it, since a truncated PNG still opens."""
    try:
        image = Image.open(io.BytesIO(png), formats=["PNG"])
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"more than {MAX_PIXELS:,} pixels")
        image.load()
    except UnidentifiedImageError:
        raise BadReply(f"sent no PNG: {quote(png[:200])}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadReply(f"sent a PNG that cannot be read ({error})") from None
    original = Size(*image.size)
    if max(original) <= max_side:
        return Screenshot(png, original, original)
    scaled = image.convert("RGB")
    scaled.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    scaled.save(file := io.BytesIO(), "PNG")
    return Screenshot(file.getvalue(), Size(*scaled.size), original)


SCREENSHOT_TRIES = 3
SCREENSHOT_PAUSE = 2.0
SLOW_ROUTE_FACTOR = 6
"""Setup and scoring get this many times `timeout`: the VM allows a command 120 s, a side server 180 s."""

_NO_MARK = "the mark is gone"
_PAGE_TYPES = ("text/html", "application/json")
_PLAIN_ROUTES = {"open": "open_file"}
_RESET = (SetupStep(type="close_all"), SetupStep(type="clear_task_files"))


class Desktop(Server):
    def __init__(
        self, url: str, side_url: str | None, settings: WAAConfig, downloads: dict[str, bytes]
    ) -> None:
        super().__init__(url, settings)
        self.side = Http(side_url, settings) if side_url else None
        self._settings = settings
        self._downloads = downloads
        self._slow_seconds = SLOW_ROUTE_FACTOR * settings.timeout

    def checks(self, *, thorough: bool) -> Checks:
        checks: Checks = {
            "reachable": lambda: self.http.attempt("GET /probe", Response.json),
            "screenshot_ok": self._try_screenshot,
        }
        if thorough:
            checks["execute_ok"] = lambda: self.execute("import pyautogui")
        if side := self.side:
            checks["evaluator_ok"] = lambda: side.attempt("GET /probe", Response.json)
        return checks

    async def close(self) -> None:
        await super().close()
        if self.side:
            await self.side.close()

    @asynccontextmanager
    async def episode(self, steps: list[SetupStep]) -> AsyncIterator[None]:
        """Set a task up, and at the end check that the VM did not restart meanwhile.

        The server has no episode ids, so a mark is left in its process. Without that, a VM that
        restarted between two steps would be scored as the agent's failure.
        """
        mark = secrets.token_hex(8)
        await self.execute(f"import sys, pyautogui\nsys.clawloop_episode = {mark!r}")
        for step in (*_RESET, *steps):
            if problem := await self.run_step(step):
                raise ServerError(f"{self.url} could not set the task up: {problem}")
        yield
        if not await self._has_mark("clawloop_episode", mark) and await self._keeps_marks():
            raise ServerError(f"{self.url} restarted during the episode, or another run is using its desktop")

    async def execute(self, statements: str, extra_seconds: float = 0.0) -> None:
        seconds = self._settings.timeout + extra_seconds
        await self.http.step(
            "POST /execute_windows", _succeeded, json={"command": statements}, seconds=seconds
        )

    async def screenshot(self) -> Screenshot:
        async def attempt() -> Screenshot:
            try:
                return await self._try_screenshot()
            except (TransientError, ServerError) as error:
                kind = Unreachable if isinstance(error, Unreachable) else TransientError
                raise kind(str(error), retry_after=SCREENSHOT_PAUSE) from None

        return await retrying(attempt, SCREENSHOT_TRIES - 1)

    async def pointer_range(self) -> Size | None:
        """Return the screen's size in mouse coordinates, if the server reports it."""

        def parse(response: Response) -> Size | None:
            if response.status == 404:
                return None
            return Size(*(int(number_in(response.json(), side)) for side in ("width", "height")))

        return await self.http.read("POST /screen_size", parse, accept=[404])

    async def run_step(self, step: SetupStep) -> str | None:
        """Run a setup step. Returns why it failed in the VM, such as a missing window, or else None."""
        parameters = step.parameters
        if isinstance(parameters, Sleep):
            await asyncio.sleep(parameters.seconds)
        elif isinstance(parameters, Download):
            for file in parameters.files:
                await self._upload(file.path, await self.download(file.url, file.path))
        elif step.type in ("execute", "command"):
            done = await self.run(parameters, "POST /setup/execute")
            if code := done["returncode"]:
                return f"{quote(parameters.command)} ended with code {code}: {quote(done.get('error'))}"
        else:
            route = f"POST /setup/{_PLAIN_ROUTES.get(step.type, step.type)}"
            response = await self.http.step(
                route, Response.plain, json=parameters.model_dump(), accept=[404], seconds=self._slow_seconds
            )
            if response.status == 404:
                return f"{route} answered 404: {quote(response.body)}"
        return None

    async def run(self, command: Command, route: str = "POST /execute") -> Json:
        """Run a command, and return the reply with its `output` and `returncode`.

        Any exit code gives a 200.
        """

        def parse(response: Response) -> Json:
            reply = _succeeded(response)
            field_of(reply, "output", str)
            field_of(reply, "returncode", int)
            return reply

        return await self.http.step(route, parse, json=command.model_dump(), seconds=self._slow_seconds)

    async def file(self, path: str) -> bytes | None:
        def parse(response: Response) -> bytes | None:
            if response.status == 404:
                response.plain()
                return None
            return _contents(response, path)

        return await self.http.read("POST /file", parse, data={"file_path": path}, accept=[404])

    async def download(self, url: str, name: str) -> bytes:
        """Fetch a task's file from its URL on this machine, once per run."""
        if url not in self._downloads:
            link = URL(url)
            host = Http(str(link.origin()), self._settings)
            try:
                self._downloads[url] = await host.read(
                    f"GET {link.raw_path_qs}",
                    lambda response: _contents(response, name, link.name),
                    allow_redirects=True,
                    seconds=self._slow_seconds,
                )
            except ServerError as error:  # not the desktop's fault, so it gets no cooldown
                raise EpisodeError(f"a file of the task cannot be fetched: {error}") from None
            finally:
                await host.close()
        return self._downloads[url]

    async def evaluate(self, side: Http, task: Json) -> tuple[float, str]:
        def parse(response: Response) -> tuple[float, str]:
            return number_in(reply := response.json(), "score"), quote(reply.get("reason", ""))

        return await side.read("POST /evaluate", parse, json=task, seconds=self._slow_seconds)

    async def _has_mark(self, name: str, mark: str) -> bool:
        def parse(response: Response) -> bool:
            if response.status == 500 and _NO_MARK.encode() in response.body:
                return False
            return bool(_succeeded(response))

        check = f"import sys\nif getattr(sys, {name!r}, '') != {mark!r}: raise OSError({_NO_MARK!r})"
        return await self.http.read("POST /execute_windows", parse, json={"command": check}, accept=[500])

    async def _keeps_marks(self) -> bool:
        """Whether the server keeps marks. One that runs each command in a new process loses them all."""
        await self.execute("import sys\nsys.clawloop_trial = 'kept'")
        return await self._has_mark("clawloop_trial", "kept")

    async def _try_screenshot(self) -> Screenshot:
        png = await self.http.attempt("GET /screenshot", lambda response: response.body)
        with self.http.explaining("GET /screenshot", self._settings.timeout):
            return await in_thread(read_screenshot, png, self._settings.max_image_side)

    async def _upload(self, path: str, contents: bytes) -> None:
        form = aiohttp.FormData({"file_path": path})
        form.add_field("file_data", contents, filename=PureWindowsPath(path).name)
        await self.http.step("POST /setup/upload", Response.plain, data=form(), seconds=self._slow_seconds)


def _succeeded(response: Response) -> Json:
    if (reply := response.json()).get("status") != "success":
        raise BadReply(f"had no success: {quote(reply)}")
    return reply


def _contents(response: Response, *names: str) -> bytes:
    is_page = any(name.lower().endswith((".html", ".htm")) for name in names)
    return response.body if is_page or response.content_type not in _PAGE_TYPES else response.plain().body
