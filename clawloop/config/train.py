"""The config of a training run."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from clawloop.config.budget import BudgetConfig
from clawloop.config.constraints import Constraints
from clawloop.config.fields import MAY_CHANGE, PLANNED, InputPath, OutputPath, PositiveInt, Section, Text
from clawloop.config.llm import DEFAULT_MODEL, EMBEDDER, LLMClientConfig, Role
from clawloop.config.serve import ServeConfig
from clawloop.config.sweep import SweepConfig
from clawloop.config.weights import WeightsConfig

MAX_WORKERS = 256


def _check_address(value: str) -> str:
    parts = urlsplit(value if "://" in value else f"tcp://{value}")
    if parts.scheme not in ("tcp", "tls") or not parts.hostname or not parts.port or "@" in parts.netloc:
        raise ValueError("must be a Dask scheduler's address, like tcp://10.0.0.5:8786 or tls://…")
    return f"{parts.scheme}://{parts.netloc}"


class RolloutConfig(Section):
    """Where episodes are run."""

    engine: Literal["local", "dask"] = "local"
    """local runs episodes in this process; dask runs them in other processes or on other machines."""
    address: Annotated[str, AfterValidator(_check_address)] | None = None
    """With dask: the scheduler of a cluster to join."""
    workers: Annotated[PositiveInt, Field(le=MAX_WORKERS)] | None = None
    """With dask: start this many workers on this machine, on 127.0.0.1."""
    worker_timeout: PositiveFloat = 600.0
    """With dask: seconds to wait while the cluster has no worker."""

    @model_validator(mode="after")
    def _names_one_cluster(self) -> Self:
        if self.engine == "dask" and (self.address is None) == (self.workers is None):
            raise ValueError("dask needs either address, to join a cluster, or workers, to start one")
        if self.engine == "local" and (self.address or self.workers):
            raise ValueError("address and workers are for a cluster; set engine to dask, or remove them")
        return self


def _check_split_size(value: object) -> int | float:
    if (type(value) is int and value >= 1) or (isinstance(value, float) and 0 < value < 1):
        return value
    raise ValueError(f"must be a fraction between 0 and 1, or a whole number of tasks, not {value!r}")


SplitSize = Annotated[
    int | float, PlainValidator(_check_split_size), WithJsonSchema({"type": "number", "exclusiveMinimum": 0})
]
TestSize = Annotated[
    int | float,
    PlainValidator(lambda value: 0 if value == 0 and value is not False else _check_split_size(value)),
    WithJsonSchema({"type": "number", "minimum": 0}),
]


class SplitsConfig(Section):
    """How many tasks are held out. The rest are trained on."""

    val: SplitSize = 0.25
    """The tasks that choose examples, holds, adapters and a sweep's winner: a fraction, or a whole number."""
    test: TestSize = 0.25
    """The tasks that measure the gain and decide nothing: a fraction, or a whole number. 0 measures none."""
    folds: Annotated[int, Field(ge=2, le=100, strict=True)] | None = None
    """In place of `test`: cross-validate, so that every task is tested once, and then learn on all."""
    seed: NonNegativeInt | None = None
    """The seed of the splits alone, so that runs with other seeds hold out the same tasks.

    Unset, the run's.
    """

    @property
    def has_test(self) -> bool:
        return bool(self.test) and not self.folds


def _check_example_count(value: object) -> object:
    if value == "auto" or (type(value) is int and value >= 0):
        return value
    raise ValueError(f"must be auto, or a whole number of 0 or more, not {value!r}")


ExampleCount = Annotated[NonNegativeInt | Literal["auto"], BeforeValidator(_check_example_count)]


class PlaybookConfig(Section):
    """What the playbook may hold, and how much the reflector reads."""

    start_from: InputPath | None = None
    """The baseline: a run's whole agent, a playbook.json, or a text file with one rule a line."""
    files: Annotated[list[InputPath], MAY_CHANGE] = Field(default_factory=list)
    """A SKILL.md, an AGENTS.md or prompt templates. Edits and rules go into them, and export as a patch."""
    max_tokens: PositiveInt = 2000
    """The most that the playbook may add to a prompt, at 4 bytes a token. So may `auto` examples."""
    max_examples: Annotated[NonNegativeInt, PLANNED] = 3
    """Worked examples from train tasks. 0 keeps your rows out, as unset does with logs or `files`."""
    nearest_examples: Annotated[ExampleCount, PLANNED] = "auto"
    """Show each request this many rows that are most like it, with their answers. auto chooses on val."""
    hold_answers: bool = True
    """Whether replies may be held to a dataset's labels or JSON schema, where that scores more on val."""
    rewrite: bool = True
    """Whether edits may replace passages of your prompts and tool descriptions. Off under serve."""
    protect: list[Text] = Field(default_factory=list)
    """Passages of your prompts and tool descriptions that no edit may touch."""
    max_edits: PositiveInt = 6
    """The most edits that are tried from one reply of the reflector."""
    trace_tokens: PositiveInt = 6000
    """The most tokens of transcripts in the reflector's prompt."""

    @model_validator(mode="after")
    def _learns_what_a_patch_holds(self) -> Self:
        for name, value in (("max_examples", 0), ("hold_answers", False)):
            if self.files and name not in self.model_fields_set:
                setattr(self, name, value)
        return self

    @property
    def fixed_nearest(self) -> int:
        """The number of nearest examples if the config sets one, and else 0."""
        return 0 if self.nearest_examples == "auto" else self.nearest_examples


class GateConfig(Section):
    """The last comparison with the baseline, which decides whether what was learned is returned."""

    max_episodes: PositiveInt = 384
    """The most episodes of the last comparison, both agents together. It ends once the winner is clear."""


class RoutingConfig(Section):
    """Learn which requests need llm_clients.teacher, and leave the rest to the task's model."""

    max_loss: Annotated[PositiveFloat, MAY_CHANGE] = 0.02
    """How far the mean reward may fall below the teacher's."""


class AgentConfig(Section):
    """The settings that training and serving have in common."""

    mode: Literal["harness_learning", "weight", "full"] = "harness_learning"
    """What is learned: a playbook, LoRA weights, or both."""
    system_prompt: str = ""
    """The agent's starting instructions."""
    llm_clients: dict[Role, LLMClientConfig]
    """Models by role. A judge must be named; a reflector or user that is left out is the task's model."""
    max_concurrency: Annotated[PositiveInt, MAY_CHANGE] = 32
    """The most episodes that run at a time."""
    seed: NonNegativeInt = 0
    """The seed of the splits, the order of tasks and a local model's sampling."""
    playbook: PlaybookConfig = Field(default_factory=PlaybookConfig)
    weights: WeightsConfig = Field(default_factory=WeightsConfig)
    gate: GateConfig = Field(default_factory=GateConfig)
    budget: Annotated[BudgetConfig, MAY_CHANGE] = Field(default_factory=BudgetConfig)
    output_dir: OutputPath | None = None
    """The run directory. Unset, a new folder under runs/."""

    @field_validator("llm_clients")
    @classmethod
    def _has_task_client(cls, clients: dict[Role, LLMClientConfig]) -> dict[Role, LLMClientConfig]:
        if "task" not in clients:
            raise ValueError(f"needs a task client, like task: {{model: {DEFAULT_MODEL}}}")
        if (embedder := clients.get("embedder")) and embedder.input_price is not None:
            embedder.output_price = embedder.output_price or 0.0  # it writes nothing
        return clients

    @property
    def teacher(self) -> LLMClientConfig | None:
        return self.llm_clients.get("teacher")

    def clients_for(self, roles: Iterable[Role]) -> dict[Role, LLMClientConfig]:
        """Return the task client, any embedder, and those of `roles`. One that was left out is filled in."""
        task = self.llm_clients["task"]
        clients: dict[Role, LLMClientConfig] = {"task": task}
        for role in [*roles, *self.llm_clients.keys() & {EMBEDDER}]:
            inherited = task.for_other_role()
            inherited.dry_run_role = task.dry_run_role and role
            clients[role] = self.llm_clients.get(role, inherited)
        return clients


class TrainConfig(AgentConfig):
    """One run: an environment, the models, and how long to learn."""

    env_type: Text
    """A name from `clawloop envs`, or module:function."""
    env_config: dict[str, Any] | None = None
    """The environment's own settings."""
    n_iterations: Annotated[NonNegativeInt, MAY_CHANGE, PLANNED] = 10
    """The most iterations. Left unset beside a budget, a playbook takes as many as help."""
    episodes_per_iter: Annotated[PositiveInt, PLANNED] = 16
    """Practice episodes per iteration. Left unset beside a budget, a playbook plans them from that."""
    splits: SplitsConfig = Field(default_factory=SplitsConfig)
    constraints: Annotated[Constraints, MAY_CHANGE] = Field(default_factory=dict)
    """Limits that the returned agent must hold, by metric: one of the grader's, output_tokens or usd."""
    routing: RoutingConfig | None = None
    """Set it to learn a router, after all other learning."""
    trackers: Annotated[list[Literal["tensorboard", "mlflow", "wandb"]], MAY_CHANGE] = Field(
        default_factory=list
    )
    """Where the config, the metrics and the result also go. Each needs the extra of its name."""
    rollout: Annotated[RolloutConfig, MAY_CHANGE] = Field(default_factory=RolloutConfig)
    serve: Annotated[ServeConfig | None, MAY_CHANGE] = None
    sweep: Annotated[SweepConfig | None, MAY_CHANGE] = None

    def is_planned(self, key: Literal["n_iterations", "episodes_per_iter"]) -> bool:
        """Return whether the key was left for the learner to plan. The config must have been validated."""
        return key not in self.model_fields_set

    @property
    def max_iterations(self) -> float:
        return math.inf if self.is_planned("n_iterations") else self.n_iterations

    @field_validator("env_config", mode="before")
    @classmethod
    def _accept_model(cls, value: object) -> object:
        return value.model_dump() if isinstance(value, BaseModel) else value
