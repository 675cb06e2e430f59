"""The parent of an outside program: `python supervisor.py KEEPALIVE_FD GRACE PROGRAM ARG...`.

It ends every descendant when the program exits, or GRACE seconds after the keepalive pipe closes. The
kernel closes that pipe when its owner dies, even by `kill -9`. This script imports nothing from clawloop.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

KILL_AFTER_SECONDS = 2.0
CANNOT_START = 127
PR_SET_CHILD_SUBREAPER = 36


def main(keepalive: int, grace: float, argv: list[str]) -> int:
    if sys.platform == "linux":
        # Orphans become our children, so a daemon that left the process group can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    owner = os.getppid()
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        program = subprocess.Popen(argv, process_group=0)
    except OSError as error:
        print(f"cannot start {argv[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_START

    # A fork of the owner may hold the keepalive open after the owner's death.
    while program.poll() is None and os.getppid() == owner:
        ready, _, _ = select.select([keepalive, signals], [], [], 1.0)
        if keepalive in ready or (ready and set(os.read(signals, 512)) != {signal.SIGCHLD}):
            break
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(grace)
    end_tree(program)
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


def end_tree(program: "subprocess.Popen[bytes]") -> None:
    """End the program and its descendants: SIGTERM once, then SIGKILL until none is left."""
    deadline = time.monotonic() + KILL_AFTER_SECONDS
    number: int = signal.SIGTERM
    while send(number, program.pid):
        time.sleep(0.01)
        if program.poll() is not None:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        number = signal.SIGKILL if time.monotonic() > deadline else 0
    program.wait()


def send(number: int, group: int) -> bool:
    """Signal the program's group and all our descendants. False if none of them was reached."""
    reached = False
    for target in (*descendants(), -group):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
            reached = True
    return reached


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents():
        children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def parents() -> list[tuple[int, int]]:
    """Return every process and its parent."""
    if sys.platform != "linux":
        table = subprocess.run(["/bin/ps", "-Ao", "pid=,ppid="], capture_output=True).stdout
        return [(int(pid), int(parent)) for pid, parent in map(bytes.split, table.splitlines())]
    pairs = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            stat = (process / "stat").read_bytes()
            pairs.append((int(process.name), int(stat.rpartition(b")")[2].split()[1])))
    return pairs


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
