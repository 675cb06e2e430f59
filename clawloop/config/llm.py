"""The settings of one model, and the default models of starter configs."""

import os
import re
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from clawloop.config.fields import MAY_CHANGE, PositiveInt, Section, Text, Url, anchor

Role = Literal["task", "reflector", "user", "judge", "teacher", "embedder"]
ROLES: tuple[Role, ...] = get_args(Role)
EMBEDDER: Role = "embedder"
AGENT_ROLES: tuple[Role, ...] = ("task", "teacher")
"""The roles whose clients answer as the agent."""
Api = Literal["chat_completions", "messages", "responses"]
TEMPLATE_SETTINGS = "chat_template_kwargs"
IMAGE_SETTINGS = "mm_processor_kwargs"
"""With `TEMPLATE_SETTINGS`, the keys of `extra_body` that a local model takes, named as servers do."""


class ProviderEndpoint(NamedTuple):
    address: str
    key_variable: str | None


class Price(NamedTuple):
    """US dollars per million tokens."""

    input: float
    output: float


class ModelSpec(NamedTuple):
    name: str
    device: str | None = None
    dtype: str | None = None
    image_settings: str = "{}"
    """The settings of the model's image processor, as JSON."""


ENDPOINTS = {
    "openai": ProviderEndpoint("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ProviderEndpoint("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": ProviderEndpoint("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": ProviderEndpoint("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": ProviderEndpoint("http://127.0.0.1:11434/v1", None),
}


class LLMClientConfig(Section):
    """One model, the connection to it, and how it is sampled."""

    model: Text
    """The provider's name for the model. With provider local, a Hugging Face id or a ./folder."""
    keep_models: list[Text] = Field(default_factory=list, exclude_if=lambda models: not models)
    """Other models on the same server. A stage of your agent that asks for one of them keeps it."""
    provider: Literal["openai", "anthropic", "gemini", "openrouter", "ollama", "local"] = "openai"
    """Sets the address and the variable that holds the key. local runs in this process."""
    api_base: Url | None = None
    """Any server that speaks `api`. The provider's key from the environment is never sent to it."""
    api: Annotated[Api | None, MAY_CHANGE] = None
    """The server's protocol. Unset, chat_completions, or messages at Anthropic with no extra_body."""
    api_key: Annotated[SecretStr | None, MAY_CHANGE] = None
    """Best written as ${oc.env:NAME}. A literal key is never stored."""
    temperature: NonNegativeFloat | None = None
    """Sampling temperature. Unset, the server chooses; a local model uses 1."""
    max_tokens: PositiveInt | None = None
    """The longest reply. Unset, the server chooses; a local model writes until it ends or loops."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 600.0
    """Seconds to wait for one request to a server."""
    max_retries: Annotated[NonNegativeInt, MAY_CHANGE] = 5
    """Further tries after a rate limit, a server error, a time-out or a dropped connection."""
    outage_timeout: Annotated[NonNegativeFloat | None, MAY_CHANGE] = None
    """Seconds to wait for a server that answered and then went down. Unset, 300; 0 if max_retries < 5."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields added to every request."""
    input_price: Annotated[NonNegativeFloat | None, MAY_CHANGE] = None
    """US dollars per million input tokens. Unset, a well-known model's list price."""
    output_price: Annotated[NonNegativeFloat | None, MAY_CHANGE] = None
    """US dollars per million output tokens. Give both prices, or neither."""
    cached_input_price: Annotated[NonNegativeFloat | None, MAY_CHANGE] = None
    """The price of cached input tokens. Needs input_price, and defaults to it (a tenth with anthropic)."""
    device: Annotated[Text | None, MAY_CHANGE] = None
    """The device of provider local: cpu, mps, cuda or cuda:N. Unset, the fastest available."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype of provider local, stored with the run. Unset, bfloat16 where supported, else float32."""
    max_images: PositiveInt = 8
    """With provider local: how many of a conversation's latest images it is shown."""
    dry_run_role: str | None = None
    """The role that this client mocks. Set by a dry run."""

    @field_validator("model")
    @classmethod
    def _anchor_folder(cls, model: str, info: ValidationInfo) -> str:
        return anchor(model, info) if model.startswith(("./", "../", "~/")) else model

    @property
    def is_mock(self) -> bool:
        """Whether a dry run's mock answers in place of the model."""
        return self.dry_run_role is not None

    @property
    def endpoint(self) -> ProviderEndpoint:
        """Where requests go, and the variable whose key may be sent there."""
        known = ENDPOINTS[self.provider]
        if self.provider == "openai":  # the SDK's convention: this variable and the key are a pair
            known = known._replace(address=os.environ.get("OPENAI_BASE_URL", "").rstrip("/") or known.address)
        return known if self.api_base in (None, known.address) else ProviderEndpoint(str(self.api_base), None)

    @property
    def protocol(self) -> Api:
        """The protocol used with the server. A custom address or extra_body implies chat completions."""
        is_plain = self.provider == "anthropic" and self.api_base is None and not self.extra_body
        return self.api or ("messages" if is_plain else "chat_completions")

    @property
    def protocols(self) -> tuple[Api, ...]:
        """All protocols that the server is known to speak, `protocol` first.

        The proxy forwards these as is.
        """
        is_openai = self.api is None and self.endpoint.address == ENDPOINTS["openai"].address
        return (self.protocol, "responses") if is_openai else (self.protocol,)

    @property
    def price(self) -> Price | None:
        """The price that the config itself states. `llm.prices` also knows list prices."""
        if self.input_price is not None and self.output_price is not None:
            return Price(self.input_price, self.output_price)
        return Price(0.0, 0.0) if self.provider == "local" else None

    def kept(self, model: object) -> str | None:
        """Return the model that a program asked for if it is in `keep_models`, else None."""
        return model if isinstance(model, str) and model in self.keep_models else None

    def for_model(self, model: str) -> "LLMClientConfig":
        """Return a copy for another model. Any prices in the config apply to that model too."""
        return self.model_copy(update={"model": model})

    def for_other_role(self) -> "LLMClientConfig":
        """Return the same model and connection, without the sampling settings."""
        return self.model_copy(
            update={"temperature": None, "max_tokens": None, "extra_body": {}, "keep_models": []}
        )


DEFAULT_MODEL = "gpt-6-luna"
STRONG_MODEL = "gpt-6.2-sol"
MODELS = {"default": DEFAULT_MODEL, "strong": STRONG_MODEL}


_MODEL_REFERENCE = re.compile(rf"(?<!\\)\$\{{clawloop\.model:({'|'.join(MODELS)})\}}")


def with_models(text: str) -> str:
    """Return a config value with each `${clawloop.model:…}` replaced by the model that it names."""
    return _MODEL_REFERENCE.sub(lambda reference: MODELS[reference[1]], text)


def with_model_names(config_text: str) -> str:
    """Replace each quoted reference with its name, so that an upgrade never changes a user's model."""
    return re.sub(r'"\$\{clawloop\.model:(\w+)\}"', lambda reference: MODELS[reference[1]], config_text)
