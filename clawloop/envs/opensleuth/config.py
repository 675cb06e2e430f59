"""The `env_config` of the `opensleuth` environment."""

import os
from typing import Literal

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from clawloop.config.fields import PositiveInt
from clawloop.core.errors import ConfigError
from clawloop.envs.remote.config import SessionsConfig, Urls

DEFAULT_URL = "http://127.0.0.1:7860"


class OpenSleuthConfig(SessionsConfig):
    """Where the server is, which of its functions are used, and in what form."""

    base_url: Urls | None = None
    """The server, or a list of them. Unset, the variable ENV_URL, or else http://127.0.0.1:7860."""
    form: Literal["multi_turn", "one_shot"] = "multi_turn"
    """In multi_turn the agent chooses its probes. In one_shot it is shown samples, and replies once."""
    source: Literal["all", "builtin", "hub"] = "all"
    """Only the server's functions from this source."""
    difficulty: Literal["easy", "medium", "hard"] | None = None
    """Only the functions of this difficulty."""
    max_steps: PositiveInt = 25
    """With multi_turn: the step limit. Probes, invalid actions and the submission all count."""
    num_samples: PositiveInt = 8
    """With one_shot: how many sample inputs and outputs the agent is shown."""
    seed: NonNegativeInt = 0
    """Sent with each reset, and with each request for sample inputs."""

    @property
    def urls(self) -> list[str]:
        if self.base_url:
            return self.base_url
        try:
            return TypeAdapter(Urls).validate_python(os.environ.get("ENV_URL", "").strip() or DEFAULT_URL)
        except ValidationError:
            raise ConfigError(
                f"ENV_URL: must be an address like {DEFAULT_URL}, with no password or query; "
                "fix it, or set env_config.base_url"
            ) from None
