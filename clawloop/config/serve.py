"""How live traffic is served, and when it is learned from."""

import ipaddress
from functools import lru_cache
from typing import Annotated

from pydantic import Field, PositiveFloat, SecretStr

from clawloop.config.fields import PositiveInt, Section, Text

MAX_BODY_MB = 32.0
TOKEN_VARIABLE = "CLAWLOOP_TOKEN"


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def address_of(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that listens on `host` and `port`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class ServeConfig(Section):
    """Settings of `clawloop serve`."""

    host: Text = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(strict=True, ge=0, le=65535)] = 30000
    """The port to listen on; 0 picks a free one. SGLang has the same default."""
    allowed_hosts: list[Text] = Field(default_factory=list)
    """Further names that clients may reach a loopback server by, like host.docker.internal."""
    token: SecretStr | None = None
    """The key to every route. Unset, one is made and kept in output_dir, in the file serve.token."""
    api_key: SecretStr | None = None
    """A key that can only chat, and not rate, train or approve. Unset, one is kept in serve.api_key."""
    learn_after_episodes: PositiveInt | None = None
    """Start a learning step once this many rated episodes are waiting."""
    learn_after_idle_minutes: PositiveFloat | None = None
    """Start a step once there has been no request for this long."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The share of conversations that stay on the bare agent, so that feedback measures the live gain."""
    canary: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The share of conversations that try a new version first. If feedback is worse, it is rolled back."""
    canary_conversations: PositiveInt = 200
    """Rated conversations after which a canary takes over, unless shown worse; sooner if shown better."""
    require_approval: bool | None = None
    """Whether a new version waits for `clawloop approve`. Unset, a learned one does unless on trial."""
    judge_traffic: bool = True
    """Have the judge rate turns that got no feedback, by what happened next."""
    examples_from_traffic: bool = False
    """Let a good conversation become a worked example, which every other conversation is then shown."""
    rubric: Text | None = None
    """What a good reply is, for the judge."""
    conversation_minutes: PositiveFloat = 30.0
    """A conversation idle for this long has ended, and is no longer pinned to its agent version."""
    max_body_mb: PositiveFloat = MAX_BODY_MB
    """The request size limit. A larger request gets a 413."""
    max_stored_mb: Annotated[float, Field(ge=1)] = 512.0
    """Disk limit for traffic.db and episodes.jsonl. Old data is deleted first, data still needed last."""

    def holds_version(self, *, is_learned: bool) -> bool:
        """Whether a new version starts as a candidate.

        A version that was not learned is the operator's own.
        """
        return bool(self.canary) or (is_learned if self.require_approval is None else self.require_approval)
