"""Under torchrun the first process runs the loop, and the others sample and train for it.

So there is one run directory, one budget and one environment, however many devices work.
"""

import os
import sys
from datetime import timedelta

from clawloop.core.errors import ConfigError

# A follower sits in a collective for as long as the leader's environment takes.
_TIMEOUT = timedelta(days=7)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def refuse_torchrun(command: str, remedy: str) -> None:
    """Raise `ConfigError` under torchrun, for a command whose work each process would repeat."""
    if under_torchrun():
        raise ConfigError(f"`clawloop {command}` does not run under torchrun; {remedy}")


def stay_on_loopback() -> None:
    """Bind gloo and NCCL to loopback if every process is local. By default they use the outside address."""
    if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")


def has_joined() -> bool:
    import torch.distributed as dist

    return under_torchrun() and dist.is_initialized()


def join_process_group() -> None:
    """Join torchrun's group, if any. The first process returns; the others work for it until it exits."""
    if not under_torchrun():
        return
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        stay_on_loopback()
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=_TIMEOUT)
    if dist.get_rank():
        from clawloop.llm.local.model import LocalModel
        from clawloop.llm.local.shards import follow

        follow(lambda spec: LocalModel.load(spec, distributed=True).group)
