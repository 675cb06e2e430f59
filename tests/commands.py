"""Running the command line as a user does."""

import json
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

REPO = Path(__file__).parent.parent
CLAWLOOP = [sys.executable, "-m", "clawloop"]


def clawloop(*args, **options):
    return subprocess.run(
        [*CLAWLOOP, *map(str, args)], capture_output=True, text=True, timeout=300, **options
    )


def write_config(config, name="config.json"):
    Path(name).write_text(json.dumps(config))
    return name


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def free_port():
    """Below the range that the system hands to clients, so that none takes it before the server starts."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000)))
            return port
