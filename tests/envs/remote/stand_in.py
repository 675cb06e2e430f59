"""A loopback server that can be made to fail in the ways that real ones do."""

import asyncio
import socket
import threading
from collections import Counter, defaultdict, deque
from functools import cache

from aiohttp import web

PAGE = "<!DOCTYPE html><html><body>Please sign in</body></html>"
FAULTS = ["reset", "500", "slow", "cut", "html"]


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class StandIn:
    """A fault strikes after the request was carried out, when repeating it would do harm."""

    def __init__(self):
        self.hits = Counter()
        self._faults = defaultdict(deque)
        self._runner = None
        # Bound for good and never listening: while the server is stopped, its port refuses and stays ours.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._port.getsockname()[1]}"
        self.start()

    def routes(self):
        raise NotImplementedError

    def forget(self):
        """Lose what a restart loses."""

    def fail(self, path, *faults):
        """The next requests for `path` each meet one of FAULTS, a status, a JSON reply, or None."""
        self._faults[path].extend(faults)

    def next_fault(self, path):
        self.hits[path] += 1
        return self._faults[path].popleft() if self._faults[path] else None

    def heal(self):
        self._faults.clear()

    def start(self):
        self.forget()
        asyncio.run_coroutine_threadsafe(self._start(), _loop()).result()

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), _loop()).result()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.stop()
        self._port.close()

    async def _start(self):
        app = web.Application(middlewares=[self._inject], client_max_size=2**26)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, *self._port.getsockname(), reuse_port=True).start()

    @web.middleware
    async def _inject(self, request, handler):
        fault = self.next_fault(request.path)
        if fault == "html" and request.path == "/ws":
            return web.Response(text=PAGE, content_type="text/html")
        response = await handler(request)
        match fault:
            case None:
                return response
            case "slow":
                await asyncio.Event().wait()
            case "html":
                return web.Response(text=PAGE, content_type="text/html")
            case "reset":
                request.transport.abort()
            case "cut":
                head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(response.body)}\r\n\r\n"
                request.transport.write(head.encode() + response.body[:-1])
                request.transport.close()
            case "half":
                return web.Response(body=response.body[: len(response.body) // 2])
            case dict():
                return web.json_response(fault)
            case _:
                return web.json_response({"detail": "injected"}, status=int(fault))
        return web.Response()
