"""The `env_config` of the `openenv` environment."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from clawloop.config.fields import PositiveInt
from clawloop.envs.remote.config import SessionsConfig, Urls

MAX_TASKS = 1_000_000


class OpenEnvConfig(SessionsConfig):
    """Where the server is, how its episodes are started, and how their rewards are added up."""

    base_url: Urls = Field(default=["http://127.0.0.1:8000"])
    """The server, or a list of them."""
    num_tasks: Annotated[PositiveInt, Field(le=MAX_TASKS)] = 100
    """The number of tasks. Each is a reset with its own seed: 0, 1, 2 and so on."""
    tasks: Annotated[list[dict[str, JsonValue]], Field(min_length=1)] | None = None
    """The reset arguments of each task, used instead of seeds."""
    reset: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for every reset. The server silently drops those that it does not know."""
    show_metadata: list[str] | None = None
    """The keys of `metadata` that the agent sees. Unset, those that state the task, if nothing else does."""
    max_steps: PositiveInt = 20
    """Actions in one episode, invalid ones included."""
    reward: Literal["sum", "last"] = "sum"
    """How steps' rewards become the episode's: their sum, or the last one."""

    @field_validator("base_url", mode="before")
    @classmethod
    def _as_http(cls, urls: object) -> object:
        """Convert WebSocket addresses to HTTP ones, since OpenEnv's own client accepts both."""
        if isinstance(urls, list):
            return [cls._as_http(url) for url in urls]
        if isinstance(urls, str) and urls.startswith(("ws://", "wss://")):
            return "http" + urls.removeprefix("ws").rstrip("/").removesuffix("/ws")
        return urls

    @model_validator(mode="after")
    def _tasks_differ(self) -> Self:
        if self.tasks is None and "seed" in self.reset:
            raise ValueError("reset.seed would make every task the same; remove it, or list tasks")
        return self
