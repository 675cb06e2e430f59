"""On PYTHONPATH, this refuses and logs every address but 127.0.0.1 that a Python process is about to use."""

import os
import sys


def _audit(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        with open(os.environ["SOCKET_LOG"], "a") as log:  # noqa: PTH123 (no import ahead of the program's)
            log.write(f"{os.getpid()} {args[1][0] or 'any'}\n")
        if args[1][0] != "127.0.0.1":
            raise PermissionError(f"{event} to {args[1]} is not loopback")


if "SOCKET_LOG" in os.environ:
    sys.addaudithook(_audit)
