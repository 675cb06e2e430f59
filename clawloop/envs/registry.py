"""Finding an environment's builder: by name, by entry point, or as module:function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from inspect import ismethod
from pkgutil import resolve_name
from typing import Any, TypeVar

from pydantic import BaseModel

from clawloop.config.llm import Role
from clawloop.core.errors import ConfigError, describe, did_you_mean
from clawloop.core.imports import import_function
from clawloop.envs.protocol import Builder, EnvSpec, Needs

B = TypeVar("B", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "clawloop.envs"
BUILT_IN = (
    "command",
    "dataset",
    "entropic",
    "function",
    "math",
    "openclaw",
    "openenv",
    "opensleuth",
    "taubench",
    "traces",
    "waa",
)
"""Each is the `build` function of the module with its name."""


@dataclass(frozen=True)
class _BuiltIn:
    """A built-in builder, which is imported when it is first used."""

    name: str

    def load(self) -> Builder:
        builder: Builder = resolve_name(f"clawloop.envs.{self.name}:build")
        return builder

    def __call__(self, config: Any, llm_clients: Any) -> Any:
        return self.load()(config, llm_clients)

    @property
    def env_spec(self) -> EnvSpec:
        return spec_of(self.load())


ENV_BUILDERS: dict[str, Builder] = {name: _BuiltIn(name) for name in BUILT_IN}


def register_env(
    name: str,
    *,
    config_model: type[BaseModel] | None = None,
    roles: Sequence[Role] = (),
    dry_run_safe: bool = False,
    requires_config: bool = False,
    needs: Needs | Callable[[Any], Needs] | None = None,
) -> Callable[[B], B]:
    """Register `build(config, llm_clients) -> (adapter, tasks)` as the environment `name`.

    `config_model` checks `env_config`. `roles` are the clients that it calls besides the agent's. To say
    more, pass `needs` instead: a `Needs`, or a function from the checked `env_config` to one. Unless
    `dry_run_safe`, a dry run never calls the builder.
    """
    if not isinstance(name, str):
        raise ConfigError('register_env: the name is missing; write @register_env("my_env")')
    if not (config_model is None or (isinstance(config_model, type) and issubclass(config_model, BaseModel))):
        raise ConfigError(f"register_env: the config_model of {name} must be a pydantic model's class")
    if roles and needs:
        raise ConfigError(f"register_env: {name} has both roles and needs; write Needs(roles=…)")
    needs_under = partial(_needs_of, name, needs or Needs(roles))
    spec = EnvSpec(config_model, needs_under, requires_config, dry_run_safe)

    def register(build: B) -> B:
        # The spec is stored on the builder, so a bare `ENV_BUILDERS[name] = other` does not inherit it.
        can_carry = hasattr(build, "__dict__") and not (ismethod(build) or hasattr(build, "env_spec"))
        carrier: Any = build if can_carry else update_wrapper(partial(build), build, updated=())
        carrier.env_spec = spec
        # A built-in is listed already, and importing it late must not undo a user's replacement.
        if not (can_carry and build.__module__ == f"clawloop.envs.{name}"):
            ENV_BUILDERS[name] = carrier
        return build

    return register


def _needs_of(name: str, needs: Needs | Callable[[Any], Needs], env_config: object) -> Needs:
    try:
        found = needs(env_config) if callable(needs) else needs
    except Exception as error:
        raise ConfigError(f"env_type: the needs function of {name} failed ({describe(error)})") from error
    if not isinstance(found, Needs):
        raise ConfigError(f"env_type: the needs of {name} are a {type(found).__name__}; give a Needs")
    return found


def spec_of(builder: Builder) -> EnvSpec:
    spec = getattr(builder, "env_spec", None)
    return spec if isinstance(spec, EnvSpec) else EnvSpec()


def env_names() -> list[str]:
    return sorted(ENV_BUILDERS.keys() | _entry_points().keys())


def find_builder(env_type: str) -> Builder:
    if env_type in ENV_BUILDERS:
        return builder.load() if isinstance(builder := ENV_BUILDERS[env_type], _BuiltIn) else builder
    reference = env_type if ":" in env_type else _entry_points().get(env_type)
    if reference is None:
        raise ConfigError(f"unknown environment {env_type!r}; {did_you_mean(env_type, env_names())}")
    return import_function(reference)


def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow, and not needed for a built-in name

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
