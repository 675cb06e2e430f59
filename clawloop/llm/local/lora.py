"""LoRA factors, and the PEFT folder that holds them."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from clawloop.core.errors import RunFailed, describe

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# Mamba's kernels read these weights directly, so a LoRA on them would be left out.
_FUSED_IN_MAMBA = re.compile(r"\.(mixer|mamba)\.(out|dt|x)_proj$")


class Factors(NamedTuple):
    down: Tensor
    """PEFT's A: rank by inputs."""
    up: Tensor
    """PEFT's B: outputs by rank."""


def linear_layers(network: Any) -> dict[str, tuple[int, int]]:
    """Return the (inputs, outputs) of every linear layer but the output head, by name."""
    head = network.get_output_embeddings()
    return {
        name: (module.nx, module.nf)
        if isinstance(module, Conv1D)
        else (module.in_features, module.out_features)
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not _FUSED_IN_MAMBA.search(name)
    }


def text_prefix(network: Any) -> str:
    """Return the prefix of the names of the language model's layers."""
    body = network.get_decoder()
    return next(f"{name}." if name else "" for name, module in network.named_modules() if module is body)


def _keys(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


@dataclass(frozen=True, eq=False)
class Lora:
    factors: Mapping[str, Factors]
    """The float32 factors, by layer name."""
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The factors by their names in a PEFT file."""
        return {k: t for name, pair in self.factors.items() for k, t in zip(_keys(name), pair, strict=True)}

    @property
    def layout(self) -> "Layout":
        shapes = {name: (down.shape[1], len(up)) for name, (down, up) in self.factors.items()}
        return Layout(shapes, self.rank, self.alpha)

    def flatten(self) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in self.tensors.values()])

    @classmethod
    def fresh(cls, network: Any, rank: int, alpha: float, seed: int) -> "Lora":
        """Return an untrained LoRA on the language model's linear layers, initialised as in PEFT."""
        prefix = text_prefix(network) if "image" in network.input_modalities else ""
        rng = torch.Generator().manual_seed(seed)
        factors = {}
        for name, (inputs, outputs) in linear_layers(network).items():
            if not name.startswith(prefix):
                continue
            down = torch.empty(rank, inputs).uniform_(-1, 1, generator=rng) / math.sqrt(inputs)
            factors[name] = Factors(
                down.to(network.device), torch.zeros(outputs, rank, device=network.device)
            )
        return cls(factors, rank, alpha)

    @classmethod
    def read(cls, folder: Path, network: Any) -> "Lora":
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            rank, alpha = int(config["r"]), float(config["lora_alpha"])
            tensors = load_file(folder / WEIGHTS_FILE)
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise RunFailed(f"cannot read the adapter {folder} ({describe(error)}); restore it") from error
        factors = {}
        for name, (inputs, outputs) in linear_layers(network).items():
            keys = _keys(name)
            if keys[0] not in tensors:  # trained on the text half alone, as the first release loaded Qwen3.5
                keys = _keys(name.replace(".language_model.", ".", 1))
            if [key in tensors and tensors[key].shape for key in keys] == [(rank, inputs), (outputs, rank)]:
                factors[name] = Factors(*(tensors.pop(key).to(network.device, torch.float32) for key in keys))
        if tensors or not factors or config.get("alpha_pattern") or config.get("use_rslora"):
            raise RunFailed(
                f"the adapter {folder} is not a plain LoRA for {network.name_or_path}; "
                "name the model that it was trained on"
            )
        return cls(factors, rank, alpha)

    def files(self, network: Any) -> dict[str, bytes]:
        """Return the contents of a folder that `PeftModel.from_pretrained` loads."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": network.name_or_path,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "target_modules": list(self.factors),
            "fan_in_fan_out": any(isinstance(network.get_submodule(name), Conv1D) for name in self.factors),
        }
        tensors = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self.tensors.items()}
        return {
            CONFIG_FILE: json.dumps(config, indent=2).encode(),
            WEIGHTS_FILE: save(tensors, metadata={"format": "pt"}),
        }


@dataclass(frozen=True)
class Layout:
    """The layout of a LoRA in one flat vector, the form in which it is optimised and sent."""

    layers: Mapping[str, tuple[int, int]]
    rank: int
    alpha: float

    @property
    def size(self) -> int:
        return self.rank * sum(map(sum, self.layers.values()))

    def view(self, flat: Tensor) -> Lora:
        parts = iter(flat.split([self.rank * side for sides in self.layers.values() for side in sides]))
        factors = {
            name: Factors(next(parts).view(self.rank, -1), next(parts).view(-1, self.rank))
            for name in self.layers
        }
        return Lora(factors, self.rank, self.alpha)


@contextmanager
def applied(lora: Lora | None, network: Any) -> Iterator[None]:
    """Add `lora` to the forward pass of a transformers model, for the plain path."""

    def add(factors: Factors, scale: float, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        change = linear(linear(inputs[0].float(), factors.down), factors.up) * scale
        return (output + change).to(output.dtype)

    with ExitStack() as hooks:
        if lora:
            for name, factors in lora.factors.items():
                hook = partial(add, factors, lora.scale)
                hooks.enter_context(network.get_submodule(name).register_forward_hook(hook))
        yield
