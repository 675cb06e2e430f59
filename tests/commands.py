"""Running the command line as a user does."""

import json
import socket
import subprocess
import sys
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
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
