"""The config of a server: what it shares with training, and `serve:`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field

from clawloop.config.check import check
from clawloop.config.draft import Draft
from clawloop.config.fields import check_url
from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.serve import ServeConfig, is_loopback
from clawloop.config.train import AgentConfig, PlaybookConfig, TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.launch.validation import agent_conflicts, draft_of
from clawloop.learn.registry import learner_roles
from clawloop.runs import migrations
from clawloop.runs.layout import ROUTER, VERSIONS
from clawloop.runs.policies import ROUTER_FILES


class LivePlaybookConfig(PlaybookConfig):
    rewrite: bool = False
    """Whether end users' feedback may change your own prompts, tool descriptions and starting playbook."""


class LiveConfig(AgentConfig):
    playbook: LivePlaybookConfig = Field(default_factory=LivePlaybookConfig)
    serve: ServeConfig = Field(default_factory=ServeConfig)

    @property
    def clients(self) -> dict[Role, LLMClientConfig]:
        teacher: list[Role] = ["teacher"] if self.teacher and self._has_router else []
        return self.clients_for(["judge", *learner_roles(self.mode), *teacher])

    @property
    def _has_router(self) -> bool:
        """Whether `start_from` or a stored version has a router. Without one, the teacher needs no key."""
        places = (self.playbook.start_from, ROUTER), (self.output_dir, ROUTER_FILES)
        return any(folder and any(expand_home(folder).glob(files)) for folder, files in places)


def load_live_config(path: Path, overrides: Sequence[str] = ()) -> LiveConfig:
    """Return a valid config from a file or a served directory. Keys that only `run` reads are passed over."""
    draft = draft_of(path, [*migrations.safe_serving_overrides(expand_home(path)), *overrides])
    unread = TrainConfig.model_fields.keys() - LiveConfig.model_fields.keys()
    data = {key: value for key, value in draft.data.items() if key not in unread}
    if (config := check(LiveConfig, data | {"serve": _section(draft)}, draft)) is not None:
        draft.problems += [*agent_conflicts(config, list(config.clients)), *_conflicts(config)]
    if draft.data.get("constraints"):
        draft.problems.append(
            "constraints: a server cannot hold what it learns to them, since live traffic has no metrics; "
            "to serve without them, add constraints=null"
        )
    if draft.problems or config is None:
        raise ConfigError(*dict.fromkeys(draft.problems))
    return config


def load_serve_section(path: Path) -> ServeConfig:
    """Return a config's `serve:` section, which is enough to reach a server, whatever else it lacks."""
    draft = draft_of(path)
    draft.problems = [problem for problem in draft.problems if problem.startswith("serve")]
    section = check(ServeConfig, _section(draft), draft, ("serve",))
    if draft.problems or section is None:
        raise ConfigError(*draft.problems)
    return section


def served_directory(path: Path) -> Path | None:
    """Return the config's output_dir, if it has been served from."""
    folder = draft_of(path).data.get("output_dir")
    return (
        expand_home(folder)
        if isinstance(folder, str) and (expand_home(folder) / VERSIONS).is_file()
        else None
    )


def is_url(text: str) -> bool:
    try:
        check_url(text)
    except ValueError:
        return False
    return True


def _section(draft: Draft) -> object:
    return {} if draft.data.get("serve") is None else draft.data["serve"]


def _conflicts(config: LiveConfig) -> Iterator[str]:
    serve = config.serve
    if serve.holdout + serve.canary >= 1:
        yield "serve.canary: with serve.holdout, it leaves no traffic to be compared with; lower one of them"
    for role, client in config.clients.items():
        if client.provider == "local" or client.dry_run_role:
            continue
        if not is_url(client.endpoint.address):  # api_base is checked already
            yield "OPENAI_BASE_URL: must be an address like http://127.0.0.1:8000/v1, with no password in it"
            continue
        address = urlsplit(client.endpoint.address)
        if address.port == serve.port and (
            address.hostname == serve.host or is_loopback(address.hostname or "")
        ):
            source = "api_base" if client.api_base else "OPENAI_BASE_URL, which is for your agent alone"
            yield (
                f"llm_clients.{role if role in config.llm_clients else 'task'}: {address.geturl()} is this "
                f"server's own address; change serve.port, or {source}"
            )
