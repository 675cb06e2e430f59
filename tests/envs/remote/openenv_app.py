"""Two environments on the real `openenv` package. Prints its address, and serves until stdin closes."""

import os
import socket
import sys
import threading
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    by: int
    trick: str = ""


class Position(Observation):
    at: int
    goal: int
    padding: str = ""


class Walk(Environment):
    """Reach the goal. The position carries over between steps, which it does only on the WebSocket."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, start=3):
        self.at, self.goal = start, 10 + (seed or 0)
        return Position(at=self.at, goal=self.goal)

    def step(self, action):
        self.at += action.by
        if action.trick == "raise":
            raise RuntimeError("the simulator crashed")
        if action.trick == "bad observation":
            return Position(at="nowhere", goal=self.goal)
        if action.trick == "slow":
            time.sleep(1.5)
        done = self.at == self.goal
        padding = "x" * 5_000_000 if action.trick == "big" else ""
        return Position(at=self.at, goal=self.goal, padding=padding, done=done, reward=1.0 if done else None)


class Toolbox(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("toolbox")

        @tools.tool
        def shout(text: str) -> str:
            """Say it in capitals."""
            return text.upper()

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Observation()


app = FastAPI()
app.mount("/walk", create_app(Walk, Move, Position, max_concurrent_envs=4))
app.mount("/single", create_app(Walk, Move, Position))
app.mount("/toolbox", create_app(Toolbox, CallToolAction, CallToolObservation))

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=3)
uvicorn.Server(config).run([listener])
