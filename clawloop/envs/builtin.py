"""Registers the environments that ship with clawloop."""

from clawloop.envs import command, dataset, entropic, math, openclaw, openenv, opensleuth, taubench, waa

__all__ = ["command", "dataset", "entropic", "math", "openclaw", "openenv", "opensleuth", "taubench", "waa"]
