"""A stand-in for the server in a WAA VM. Run as a program, it drives the real desktop of $DISPLAY."""

import asyncio
import builtins
import contextlib
import io
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from unittest import mock

from aiohttp import web
from PIL import Image, ImageGrab

from tests.envs.remote.stand_in import StandIn


class Vm(StandIn):
    """The statements are really executed, against a pyautogui that only records its calls."""

    def __init__(self, folder, size=(400, 300), pointer=None):
        self.folder, self.size, self.pointer = Path(folder), size, pointer or size
        self.folder.mkdir(exist_ok=True)
        self.pyautogui, self.setup, self.programs = mock.Mock(), [], []
        super().__init__()

    def forget(self):
        self.modules = {
            "sys": SimpleNamespace(platform="win32"),
            "time": mock.Mock(),
            "pyautogui": self.pyautogui,
        }

    def routes(self):
        return [
            web.get("/probe", self.probe),
            web.get("/screenshot", self.screenshot),
            web.post("/screen_size", self.screen_size),
            web.post("/execute_windows", self.execute_windows),
            web.post("/execute", self.execute),
            web.post("/setup/execute", self.execute),
            web.post("/setup/upload", self.upload),
            web.post("/setup/{kind}", self.set_up),
            web.post("/file", self.file),
        ]

    def path(self, name):
        return self.folder / PureWindowsPath(name).name

    def grab(self):
        return Image.new("RGB", self.size, (self.hits["/execute_windows"] % 256, 0, 0))

    def run_statements(self, code):
        exec(code, {"__builtins__": vars(builtins) | {"__import__": lambda name, *_: self.modules[name]}})

    async def has_window(self, name):
        return name != "missing"

    async def probe(self, request):
        return web.json_response({"status": "Probe successful", "message": "Service is operational"})

    async def screenshot(self, request):
        self.grab().save(png := io.BytesIO(), "PNG")
        return web.Response(body=png.getvalue(), content_type="image/png")

    async def screen_size(self, request):
        return web.json_response(dict(zip(("width", "height"), self.pointer, strict=True)))

    async def execute_windows(self, request):
        code = (await request.json())["command"]
        try:
            with contextlib.redirect_stdout(printed := io.StringIO()):
                self.run_statements(code)
            if "error" in printed.getvalue().lower():
                raise RuntimeError(printed.getvalue())
        except Exception as error:
            return web.json_response({"status": "error", "message": str(error)}, status=500)
        return web.json_response({"status": "success"})

    async def execute(self, request):
        body = await request.json()
        command, shell = body["command"], body.get("shell", False)
        command = shlex.split(command) if isinstance(command, str) and not shell else command
        done = await asyncio.to_thread(
            subprocess.run, command, shell=shell, cwd=self.folder, capture_output=True, text=True
        )
        return web.json_response(
            {"status": "success", "output": done.stdout, "error": done.stderr, "returncode": done.returncode}
        )

    async def upload(self, request):
        form = await request.post()
        self.path(form["file_path"]).write_bytes(form["file_data"].file.read())
        return web.Response(text="File Uploaded", content_type="text/html")

    async def set_up(self, request):
        kind, body = request.match_info["kind"], await request.json()
        self.setup.append(kind)
        if kind == "launch":
            self.programs.append(await asyncio.create_subprocess_exec(*body["command"], cwd=self.folder))
        elif kind == "close_all":
            while self.programs:
                (program := self.programs.pop()).kill()
                await program.wait()
        elif kind == "clear_task_files":
            for file in self.folder.iterdir():
                file.unlink()
        elif kind == "create_file":
            self.path(body["path"]).write_text(body["content"])
        elif (kind == "open_file" and not self.path(body["path"]).exists()) or (
            kind == "activate_window" and not await self.has_window(body["window_name"])
        ):
            return web.Response(text="Not found", status=404, content_type="text/html")
        return web.Response(text="Done", content_type="text/html")

    async def file(self, request):
        if not (file := self.path((await request.post())["file_path"])).exists():
            return web.json_response({"error": "File not found"}, status=404)
        return web.Response(body=file.read_bytes(), content_type="application/octet-stream")


class SideServer(StandIn):
    def __init__(self):
        self.tasks = []
        super().__init__()

    def routes(self):
        return [
            web.get("/probe", self.probe),
            web.post("/evaluate", self.evaluate),
            web.get("/files/{name}", self.file),
        ]

    async def probe(self, request):
        return web.json_response({"status": "ok"})

    async def evaluate(self, request):
        self.tasks.append(await request.json())
        return web.json_response({"success": False, "score": 0.75, "reason": "Score: 0.75"})

    async def file(self, request):
        return web.Response(body=request.match_info["name"].encode())


class RealDesktop(Vm):
    def grab(self):
        return ImageGrab.grab(xdisplay=os.environ["DISPLAY"])

    def run_statements(self, code):
        exec(code, {})

    async def has_window(self, name):
        """There is no window manager to ask: a window leaves a file of its name once it is drawn."""
        deadline = time.monotonic() + 60
        while not self.path(name).exists() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return self.path(name).exists()


if __name__ == "__main__":
    print(RealDesktop(sys.argv[1], (800, 600)).url, flush=True)
    sys.stdin.read()
