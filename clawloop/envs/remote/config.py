"""The settings that every remote environment has."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat

from clawloop.config.fields import MAY_CHANGE, PositiveInt, Section, Url
from clawloop.core.errors import RunFailed


def _distinct(urls: list[str]) -> list[str]:
    if not urls or len(set(urls)) < len(urls):
        raise ValueError("must be an address, or a list that names each server once")
    return urls


def _rising(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("must be the worst reward and then the best, like [0, 100]")
    return bounds


Urls = Annotated[
    list[Url],
    BeforeValidator(lambda urls: [urls] if isinstance(urls, str) else urls, str | list[str]),
    AfterValidator(_distinct),
    MAY_CHANGE,
]


class RemoteConfig(Section):
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 30.0
    """Seconds to wait for one reply from a server."""
    max_retries: Annotated[NonNegativeInt, MAY_CHANGE] = 3
    """Retries of a read or a failed connection. A step is never sent twice."""
    max_outage: Annotated[NonNegativeFloat, MAY_CHANGE] = 30.0
    """Seconds that every server may be down or full before the run fails."""


class SessionsConfig(RemoteConfig):
    """The settings of servers that run several episodes at once and have their own reward scale."""

    episodes_per_server: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """Concurrent episodes on one server. Unset, as many as the server accepts."""
    reward_range: Annotated[list[float], AfterValidator(_rising)] | None = None
    """The server's worst and best reward, scaled to 0 and 1. Unset, rewards are not scaled."""

    def scaled(self, reward: float) -> float:
        if self.reward_range is None:
            if reward < 0:
                raise RunFailed(
                    f"the server gave a reward of {reward:g}, which an agent that makes no move would beat; "
                    "set env_config.reward_range: [worst, best] in a new run"
                )
            return reward
        worst, best = self.reward_range
        return min(1.0, max(0.0, (reward - worst) / (best - worst)))

    @property
    def one_process(self) -> str | None:
        reason = "only one process can keep to env_config.episodes_per_server"
        return reason if self.episodes_per_server else None
