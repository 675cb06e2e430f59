"""Registers the environments that ship with clawloop."""

from clawloop.envs import dataset, entropic, math, openclaw, taubench

__all__ = ["dataset", "entropic", "math", "openclaw", "taubench"]
