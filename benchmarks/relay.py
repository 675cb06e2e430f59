"""A loopback relay to a model's server, which stores each reply and counts what each side asks for."""

import hashlib
import json
import os
import threading
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from clawloop.core.files import write_atomically

HEADERS = {
    "Content-Type": "application/json",
    "Authorization": f"Bearer {os.environ.get('BENCHMARK_API_KEY', 'none')}",
}


class Replies:
    """Replies by request. A cell that is run again pays only for what it had not reached."""

    def __init__(self, api_base: str, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._api_base, self._folder, self._lock = api_base, folder, threading.Lock()
        self._samples = Counter[str]()
        self.spent = Counter[str]()
        """The calls and tokens that were asked for, and how many of the calls were stored."""

    def __call__(self, body: dict) -> dict:
        is_greedy = body.get("temperature") == 0
        key = json.dumps({name: value for name, value in body.items() if not (is_greedy and name == "seed")})
        with self._lock:
            self._samples[key] += not is_greedy  # asking again draws another sample
            file = self._folder / hashlib.sha256(f"{self._samples[key]}{key}".encode()).hexdigest()
        if not (is_stored := file.exists()):
            request = urllib.request.Request(
                f"{self._api_base}/chat/completions", json.dumps(body).encode(), HEADERS
            )
            with urllib.request.urlopen(request) as response:
                data = response.read()
            with self._lock:
                write_atomically(file, [data])
        usage = (reply := json.loads(file.read_bytes()))["usage"]
        with self._lock:
            self.spent.update(
                calls=1, tokens=usage["prompt_tokens"] + usage["completion_tokens"], stored=int(is_stored)
            )
        return reply


@contextmanager
def serving(routes: dict[str, Callable[[object], object]]) -> Iterator[str]:
    """Serve functions of JSON by path, and yield the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, data = 200, json.dumps(routes[self.path](body)).encode()
            except urllib.error.HTTPError as error:
                status, data = error.code, error.read()
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
