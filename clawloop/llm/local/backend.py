"""The backend of `provider: local`."""

import json
import random
import zlib
from collections.abc import Sequence
from dataclasses import replace

from clawloop.config.llm import IMAGE_SETTINGS, TEMPLATE_SETTINGS, LLMClientConfig, ModelSpec
from clawloop.config.weights import WeightsConfig
from clawloop.core.errors import EpisodeError
from clawloop.core.events import Listener, Notice
from clawloop.llm.ledger import GROWTH
from clawloop.llm.local.chat import PromptSettings
from clawloop.llm.local.engine import InferenceEngine, Sampling
from clawloop.llm.local.request import with_format
from clawloop.llm.local.training.trainer import LoraTrainer
from clawloop.llm.protocol import Backend, Reply, Request
from clawloop.llm.sizing import LONGEST_REPLY

DEFAULT_TEMPERATURE = 1.0
FIRST_MAX_TOKENS = 512
"""The first limit tried when none is set.

A longer reply is sampled again with more, unless it is only repeating itself.
"""
LOOP_COMPRESSION = 8


class LocalBackend(Backend):
    """One role's sampling settings, on an engine that it shares with every role of the same model."""

    engine: InferenceEngine

    def __init__(self, config: LLMClientConfig, others: Sequence[Backend] = ()) -> None:
        temperature = DEFAULT_TEMPERATURE if config.temperature is None else config.temperature
        template_settings = config.extra_body.get(TEMPLATE_SETTINGS)
        self.sampling = Sampling(
            temperature,
            config.max_tokens or FIRST_MAX_TOKENS,
            PromptSettings(
                template_settings if isinstance(template_settings, dict) else {}, config.max_images
            ),
        )
        self._model, self._own_limit = config.model, config.max_tokens
        image_settings = config.extra_body.get(IMAGE_SETTINGS)
        spec = ModelSpec(config.model, config.device, config.dtype, json.dumps(image_settings or {}))
        engines = [other.engine for other in others if isinstance(other, LocalBackend)]
        compared = slice(None if image_settings else -1)  # a role with no image settings takes any
        shared = next((engine for engine in engines if engine.spec[compared] == spec[compared]), None)
        # torchrun's processes hold one model, so only the first is distributed.
        self.engine = shared or InferenceEngine(spec, distributed=not engines)

    async def complete(self, request: Request) -> Reply:
        temperature, limit = self.sampling.temperature, self._own_limit or request.max_tokens
        if request.own_sampling:
            limit = request.max_tokens or self._own_limit
            if (asked := request.options.get("temperature")) is not None:
                if not isinstance(asked, int | float) or not 0 <= asked <= 2:
                    raise EpisodeError("temperature must be a number from 0 to 2")
                temperature = asked
        request, grammar = with_format(request)
        most = request.cap or limit or LONGEST_REPLY
        length = most if limit else min(most, FIRST_MAX_TOKENS)
        if request.seed is None:  # so that a second try goes on with the same reply
            request = replace(request, seed=random.getrandbits(63))
        while True:
            sampling = self.sampling._replace(temperature=temperature, max_tokens=length, grammar=grammar)
            reply = await self.engine.generate(request, sampling)
            is_cut = reply.finish_reason == "length" and reply.output_tokens == length
            if not is_cut or length == most or _is_looping(reply):
                return reply
            length = min(most, GROWTH * length)

    async def load(self, emit: Listener) -> None:
        emit(Notice(f"Loading {self._model}…"))
        await self.engine.run(lambda model: None)

    def trainer(self, config: WeightsConfig, seed: int) -> LoraTrainer:
        return LoraTrainer(self.engine, self.sampling, config, seed)

    async def close(self) -> None:
        await self.engine.close()


def _is_looping(reply: Reply) -> bool:
    """Whether a reply's last tokens repeat, so that a higher limit would not end it."""
    tail = str(reply.turn.sampled_ids[-FIRST_MAX_TOKENS:] if reply.turn else "").encode()
    return len(tail) > LOOP_COMPRESSION * len(zlib.compress(tail))
