"""A local model: loading it on a device, choosing its sampler, and saving it with a LoRA merged."""

import ctypes
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from clawloop.config.llm import ModelSpec
from clawloop.core.errors import ConfigError, EpisodeError, RunFailed, describe
from clawloop.core.messages import one_line
from clawloop.llm.local import products
from clawloop.llm.local.attention import needs_eager_attention
from clawloop.llm.local.chat import ChatFormat
from clawloop.llm.local.decoder import Decoder, why_not_covered
from clawloop.llm.local.guide import Guides
from clawloop.llm.local.lora import Lora
from clawloop.llm.local.request import BatchRow
from clawloop.llm.local.sampler import FastSampler, PlainSampler
from clawloop.llm.local.shards import ProcessGroup, ShardedSampler
from clawloop.llm.local.vision import Vision

logger = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    network: Any
    """The transformers model, on the CPU."""
    tokenizer: Any
    processor: Any
    """The image processor, or None if the model reads only text."""


def read_pretrained(name: str, dtype: str) -> Pretrained:
    source = os.path.expanduser(name)  # noqa: PTH111 (a hub id is no Path)
    with _loading(name):
        processor = _processor(source, AutoConfig.from_pretrained(source, trust_remote_code=False))
        if processor:
            tokenizer = processor.tokenizer
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        else:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise RunFailed(f"{name} has no chat template; name its instruct or chat version")
        kind: Any = AutoModelForImageTextToText if processor else AutoModelForCausalLM
        return Pretrained(
            kind.from_pretrained(source, dtype=dtype, trust_remote_code=False), tokenizer, processor
        )


def images_only(processor_class: Any) -> Any:
    """Return the same processor without its part for video, which would need torchvision."""
    parts = [part for part in processor_class.get_attributes() if part != "video_processor"]
    return type(
        processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: parts)}
    )


def _processor(source: str, config: Any) -> Any:
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    try:
        if config.is_encoder_decoder or getattr(config, "image_token_id", None) is None:
            raise ValueError(f"{config.model_type} does not put images among its tokens")
        # Always Pillow's, so that a run sees the same pixels on every machine.
        kind = images_only(PROCESSOR_MAPPING[type(config)])
        return kind.from_pretrained(source, backend="pil", trust_remote_code=False)
    except (OSError, ValueError, ImportError, KeyError) as error:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        logger.warning("%s will read text only (%s)", source, _cause(error))
        return None


def _cause(error: Exception) -> str:
    return one_line(describe(error).split("\n\n")[0], 300)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Hide transformers' progress bars, though not a download's, and name the remedy for a failure."""
    hidden = {"disable": True}
    previous = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | hidden))
    try:
        yield
    except (OSError, ValueError, ImportError, KeyError, SafetensorError) as error:
        raise RunFailed(
            f"cannot load the local model {name} ({_cause(error)}); name a "
            "Hugging Face chat model that you can download, or a folder that holds one"
        ) from error
    finally:
        transformers_logging.set_tqdm_hook(previous)


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    if first := re.fullmatch(r"cuda(?::(\d+))?", name):  # torchrun's processes take one each, from there on
        name = f"cuda:{int(first[1] or 0) + int(os.environ.get('LOCAL_RANK', 0))}"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RunFailed(f"torch cannot use the device {name!r}; set device: cpu, or leave it out") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def fastest_dtype(device: torch.device) -> Literal["float32", "bfloat16"]:
    """Return bfloat16 if the device has it natively, else float32, which beats emulation."""
    if device.type == "cpu":
        is_native = products.cpu_has_bfloat16()
    else:
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_native else "float32"


class LocalModel:
    """A loaded model, used only on its engine's thread. The base weights never change."""

    def __init__(self, spec: ModelSpec, pretrained: Pretrained, distributed: bool) -> None:
        network, tokenizer, processor = pretrained
        self.spec = spec
        self.group = ProcessGroup(self, spec, distributed)
        self.network = network.eval().requires_grad_(False)
        config = network.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        stops = network.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self.vision = Vision(network, processor, json.loads(spec.image_settings)) if processor else None
        if self.vision:  # as an input, it would stand for an image that is not there
            stops.append(self.vision.token_id)
        self.chat = ChatFormat(tokenizer, frozenset(stop for stop in stops if stop is not None), self.vision)
        self.guides = Guides(tokenizer, self.chat)
        self.decoder: Decoder | None = None
        self.own_sampler: FastSampler | PlainSampler
        if obstacle := why_not_covered(network.config):
            if self.group.leads:
                logger.warning("%s takes the plain, slower path, because of %s", spec.name, obstacle)
            self.own_sampler = PlainSampler(network, self.read_adapter, self.context, self.vision)
        else:
            self.decoder = Decoder(network)
            self.own_sampler = FastSampler(self.decoder, self.read_adapter, vision=self.vision)
        self.sampler = ShardedSampler(self.group) if self.group.size > 1 else self.own_sampler

    @classmethod
    def load(cls, spec: ModelSpec, distributed: bool = False) -> "LocalModel":
        gc.collect()  # an earlier run's model may still hold the memory
        device = choose_device(spec.device)
        dtype = spec.dtype or ("float32" if device.type == "cpu" else fastest_dtype(device))
        pretrained = read_pretrained(spec.name, dtype)
        pretrained.network.to(device)
        if needs_eager_attention(device, pretrained.network.config.get_text_config()):
            pretrained.network.set_attn_implementation("eager")
        model = cls(spec, pretrained, distributed)
        _return_freed_memory()
        is_emulated = device.type == "cpu" and dtype not in ("float32", fastest_dtype(device))
        if is_emulated and (model.vision or not model.decoder):  # the decoder computes in float32 there
            logger.warning("This CPU is slow in %s; a new run with dtype unset takes the fastest", dtype)
        if model.group.leads:
            model.sampler.step()  # an empty one, so that the followers load now and report any failure
        return model

    def start(self, row: BatchRow, prompt: list[int]) -> None:
        """Have the sampler answer a prompt. The reply is cut off where the context ends."""
        if len(prompt) >= self.context:
            raise EpisodeError(
                f"the prompt has {len(prompt)} tokens, and {self.spec.name} holds {self.context} "
                "with its reply; shorten it, or use a model with a longer context"
            )
        row.ids, row.stop_ids, row.spell = prompt, self.chat.stop_ids, self.chat.spell
        row.max_tokens = min(row.max_tokens, self.context - len(prompt))
        self.guides.attach(row)
        self.sampler.add(row)

    def read_adapter(self, folder: Path) -> Lora:
        return Lora.read(folder, self.network)


def _return_freed_memory() -> None:
    """Return the loader's freed memory to the system. glibc would keep about half the model's size."""
    with suppress(AttributeError, OSError, TypeError):  # other systems have no such call
        ctypes.CDLL(None).malloc_trim(0)


def save_merged(base: str, adapter: Path, folder: Path) -> None:
    """Save a base model with its adapter merged in.

    Uses float32: bfloat16 would round a small update away.
    """
    network, tokenizer, processor = read_pretrained(base, "float32")
    if getattr(network.config, "quantization_config", None):
        raise ConfigError(f"{base} is quantised, so merging would change its outputs; use --format peft")
    lora = Lora.read(adapter, network)
    for name, (down, up) in lora.factors.items():
        layer = network.get_submodule(name)
        change = up @ down * lora.scale
        layer.weight.data += change.T if isinstance(layer, Conv1D) else change
    try:
        network.save_pretrained(folder)
    except SafetensorError as error:
        raise RunFailed(f"cannot write the merged model ({error}); make room for it") from error
    (processor or tokenizer).save_pretrained(folder)
