"""The fast path's forward pass for models built like Llama, with its KV cache and CUDA graphs.

Sampling and training share it. It runs an unpadded list of tokens on the model's own weights. LoRA is
added beside them and never merged, so they cannot drift, and bfloat16 cannot round an update away.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, rms_norm, silu
from torch.utils.checkpoint import checkpoint

from clawloop.core.errors import RunStopped, describe
from clawloop.llm.local.attention import Indices, RowAttention
from clawloop.llm.local.lora import Factors, Lora, text_prefix

logger = logging.getLogger(__name__)


ARCHITECTURES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
)
VISION_ARCHITECTURES = frozenset({"idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"})
FEW_TOKENS = 128
SIMD_ROWS = 8

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""(layer number, query_TGHD, keys and values of the same tokens as T2GD) -> output_TGHD."""
FusedLora = list[list[Factors | None]]
"""LoRA factors by layer, then by projection."""


class Tokens(NamedTuple):
    ids_T: Tensor
    positions: Tensor
    """One position for each token, or three rows of them for Qwen-VL."""
    features_DNE: Tensor | None = None
    """The features of the image tokens, as in `EncodedImage`."""


def why_not_covered(config: Any) -> str | None:
    """Return why a model with this transformers config cannot take the fast path, or None."""
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    if config.model_type in VISION_ARCHITECTURES:
        config = config.get_text_config()
    if config.model_type not in ARCHITECTURES:
        return f"the architecture {config.model_type}"
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act}"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "a RoPE that changes with length"
    return None


def spare_rows(count: int, device: torch.device) -> int:
    """Return how many rows pad a small batch on a CPU, where BLAS multiplies 32 rows faster than 23."""
    return -count % SIMD_ROWS if device.type == "cpu" and SIMD_ROWS < count <= FEW_TOKENS else 0


def project(
    x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None = None, lora: Factors | None = None
) -> Tensor:
    if x_TI.is_cpu and x_TI.dtype == torch.float32 and len(x_TI) <= FEW_TOKENS:
        # In this order BLAS streams the weights instead of repacking them.
        x_IT = x_TI.T
        y_OT = weight_OI @ x_IT if bias is None else torch.addmm(bias[:, None], weight_OI, x_IT)
        y_OT = y_OT.addmm_(lora.up, lora.down @ x_IT) if lora else y_OT
        return y_OT.T if len(x_TI) > SIMD_ROWS else y_OT.T.contiguous()
    y_TO = linear(x_TI, weight_OI, bias)
    return y_TO.addmm_(linear(x_TI, lora.down), lora.up.T) if lora else y_TO


class _Projection:
    """Linear layers of one input as one matrix. The layers keep views of it, so nothing is held twice."""

    def __init__(self, layer: nn.Module, prefix: str, *names: str) -> None:
        self.parts: dict[str, Any] = {f"{prefix}.{name}": layer.get_submodule(name) for name in names}
        parts = list(self.parts.values())
        self.weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
        self.bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        for part, view in zip(parts, self.weight.split([part.out_features for part in parts]), strict=True):
            part.weight.data = view

    def fuse(self, lora: Lora) -> Factors | None:
        if not self.parts.keys() & lora.factors.keys():
            return None
        empty = self.weight.new_empty
        factors = [
            lora.factors.get(name) or Factors(empty(0, part.in_features), empty(part.out_features, 0))
            for name, part in self.parts.items()
        ]
        down = torch.cat([factor.down for factor in factors])
        up = torch.block_diag(*(factor.up for factor in factors)) * lora.scale
        return Factors(down.to(self.weight.dtype), up.to(self.weight.dtype))

    def __call__(self, x_TI: Tensor, lora: Factors | None) -> Tensor:
        return project(x_TI, self.weight, self.bias, lora)


def _normalise(x: Tensor, norm: Any) -> Tensor:
    return rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


class Layer:
    def __init__(self, layer: Any, prefix: str, config: Any) -> None:
        attention = layer.self_attn
        self.window: int | None = None
        if config.model_type != "llama":
            self.window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.projections = (
            _Projection(layer, prefix, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            _Projection(layer, prefix, "self_attn.o_proj"),
            _Projection(layer, prefix, "mlp.gate_proj", "mlp.up_proj"),
            _Projection(layer, prefix, "mlp.down_proj"),
        )
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._heads = config.num_attention_heads, config.num_key_value_heads, attention.head_dim

    def before(self, x_TE: Tensor, cos: Tensor, sin: Tensor, lora: Factors | None) -> tuple[Tensor, Tensor]:
        """Return the queries, and the stacked keys and values, for attention."""
        n_query, n_key, size = self._heads
        heads_TND = self.projections[0](_normalise(x_TE, self._norms[0]), lora).unflatten(1, (-1, size))
        heads_TND = heads_TND.contiguous()
        rotated, value = heads_TND.split([n_query + n_key, n_key], dim=1)
        if self._head_norms:
            parts = zip(rotated.split([n_query, n_key], dim=1), self._head_norms, strict=True)
            rotated = torch.cat([_normalise(part, norm) for part, norm in parts], dim=1)
        rotated = torch.addcmul(rotated * cos, rotated.roll(size // 2, -1), sin)
        query, key = rotated.split([n_query, n_key], dim=1)
        return query.unflatten(1, (n_key, -1)), torch.stack([key, value], dim=1)

    def after(self, x_TE: Tensor, attended_TGHD: Tensor, lora: Sequence[Factors | None]) -> Tensor:
        _, out, gate_up, down = self.projections
        x_TE = x_TE + out(attended_TGHD.flatten(1), lora[1])
        gate, up = gate_up(_normalise(x_TE, self._norms[1]), lora[2]).chunk(2, dim=1)
        return x_TE + down(silu(gate) * up, lora[3])


class Decoder:
    def __init__(self, network: Any) -> None:
        self._body, config = network.get_decoder(), network.config.get_text_config()
        prefix = text_prefix(network)
        self.layers = [
            Layer(layer, f"{prefix}layers.{n}", config) for n, layer in enumerate(self._body.layers)
        ]
        self.halted = False
        """Whether to end the pass at the next layer, forward or backward. Any thread may set it."""
        self.windows = {layer.window for layer in self.layers}
        self.head: Tensor = network.lm_head.weight
        self.device, self.dtype = self.head.device, self.head.dtype
        size = self._body.layers[0].self_attn.head_dim
        self.memory_shape = (2, config.num_key_value_heads, size)
        self._signs = torch.tensor([-1, 1]).repeat_interleave(size // 2).to(self.head)

    def fuse(self, lora: Lora | None) -> FusedLora:
        return [[part.fuse(lora) if lora else None for part in layer.projections] for layer in self.layers]

    def __call__(self, tokens: Tokens, attend: Attend, lora: FusedLora, recompute: bool = False) -> Tensor:
        """Return the hidden states that `head` reads.

        `recompute` trades time for the backward pass's memory.
        """
        ids_T, positions, features_DNE = tokens
        x_TE = embedding(ids_T.clamp(min=0), self._body.embed_tokens.weight)
        deeper_DNE: Sequence[Tensor] = ()
        if features_DNE is not None:
            places_N = (ids_T < 0).nonzero().flatten()
            x_TE[places_N], *deeper_DNE = features_DNE.to(x_TE.dtype)
        cos, sin = (part.transpose(0, 1) for part in self._body.rotary_emb(x_TE, positions[..., None, :]))
        sin = sin * self._signs

        def run(n: int, x_TE: Tensor) -> Tensor:
            layer = self.layers[n]
            return layer.after(x_TE, attend(n, *layer.before(x_TE, cos, sin, lora[n][0])), lora[n])

        for n in range(len(self.layers)):
            x_TE = checkpoint(run, n, x_TE, use_reentrant=False) if recompute else run(n, x_TE)
            if n < len(deeper_DNE):
                x_TE = x_TE.index_add(0, places_N, deeper_DNE[n])
            self._stop_if_halted()
            if x_TE.requires_grad:
                x_TE.register_hook(self._stop_if_halted)
        return _normalise(x_TE, self._body.norm)

    def _stop_if_halted(self, *_: Tensor) -> None:
        if self.halted:
            raise RunStopped("the run has ended")


MAX_TOKENS = 2**17
MAX_BYTES = 2**31
CUDA_SHARE = 0.3


def affordable_tokens(decoder: Decoder) -> int:
    numbers = len(decoder.layers) * math.prod(decoder.memory_shape) + decoder.head.shape[1]
    budget = MAX_BYTES
    if decoder.device.type == "cuda":
        budget = int(torch.cuda.mem_get_info(decoder.device)[0] * CUDA_SHARE)
    return min(MAX_TOKENS, budget // (numbers * decoder.dtype.itemsize))


class Storage:
    def __init__(self, decoder: Decoder, capacity: int) -> None:
        empty = decoder.head.new_empty  # on a CPU, a slot takes no memory until it is written
        self.spare_slot = capacity
        """The slot that padding rows write to."""
        self.hidden = empty(capacity + 1, decoder.head.shape[1])
        self._memory = [empty(capacity + 1, *decoder.memory_shape) for _ in decoder.layers]
        self._decoder = decoder

    def compute(
        self,
        tokens: Tokens,
        slots_T: Tensor,
        attention: Callable[[Tensor, Tensor, int | None], Tensor],
        lora: FusedLora,
    ) -> None:
        """Fill the slots of new tokens."""

        def attend(layer: int, query: Tensor, new: Tensor) -> Tensor:
            memory = self._memory[layer].index_copy_(0, slots_T, new)
            return attention(query, memory, self._decoder.layers[layer].window)

        self.hidden.index_copy_(0, slots_T, self._decoder(tokens, attend, lora))


MIN_ROWS = 8
MIN_WIDTH = 256
MAX_KEYS = 2**18
"""The most keys that a graph gathers. Each row gathers its own, so beyond this tiling is faster."""

Work = Callable[[], None]


class _Graph(NamedTuple):
    inputs: Tensor
    """For each row: its token, position, place in the row and slot, then the slots of its keys."""
    replay: Work


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _tensors(lora: FusedLora) -> list[Tensor]:
    return [tensor for layer in lora for factors in layer for tensor in factors or ()]


class CudaCapture:
    """A recorder of work as a CUDA graph. Graphs never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._works = True

    def __call__(self, work: Work) -> Work:
        if not self._works:
            return work
        work()  # libraries set themselves up on first use, which a capture does not allow
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            logger.warning("Sampling without CUDA graphs, which is slower: %s", describe(error))
            self._works = False
            return work
        return graph.replay


class GraphedDecoder:
    """Decode steps replayed as CUDA graphs.

    A graph reads fixed addresses, so inputs and adapters are copied in rather than passed.
    """

    def __init__(self, decoder: Decoder, storage: Storage, capture: Callable[[Work], Work]) -> None:
        self._decoder, self._storage, self._capture = decoder, storage, capture
        self._graphs: dict[tuple[int, int, int], _Graph] = {}
        self._stages: dict[object, FusedLora] = {}
        self._staged: tuple[FusedLora, FusedLora] | None = None
        """The last adapter, and its copy."""

    def run(
        self, tokens: Sequence[int], positions: Indices, paths: Sequence[Indices], lora: FusedLora
    ) -> bool:
        """Compute the last token of each path. Returns False, having done nothing, if they are too long."""
        rows, width = _bucket(len(paths), MIN_ROWS), _bucket(max(map(len, paths)), MIN_WIDTH)
        if rows * width > MAX_KEYS:
            return False
        # Padding must point at written slots: a mask does not hide a NaN.
        inputs = np.full((rows, 4 + width), self._storage.spare_slot)
        inputs[:, :3] = 0
        for row, token, position, path in zip(inputs, tokens, positions, paths, strict=False):
            row[:3] = token, position, len(path) - 1
            row[3:] = path[-1]
            row[4 : 4 + len(path)] = path
        stage = self._stage(lora)
        if graph := self._graphs.get(key := (rows, width, id(stage))):
            graph.inputs.copy_(torch.from_numpy(inputs))
        else:
            fixed = torch.tensor(inputs, device=self._decoder.device)
            graph = self._graphs[key] = _Graph(fixed, self._capture(lambda: self._compute(fixed, stage)))
        graph.replay()
        return True

    def _stage(self, lora: FusedLora) -> FusedLora:
        if not self._staged or self._staged[0] is not lora:
            shapes = tuple(factors and factors.down.shape for layer in lora for factors in layer)
            if shapes not in self._stages:
                self._stages[shapes] = [
                    [factors and Factors(*map(torch.empty_like, factors)) for factors in layer]
                    for layer in lora
                ]
            for fixed, tensor in zip(_tensors(self._stages[shapes]), _tensors(lora), strict=True):
                fixed.copy_(tensor)
            self._staged = lora, self._stages[shapes]
        return self._staged[1]

    def _compute(self, inputs: Tensor, lora: FusedLora) -> None:
        ids_B, positions_B, places_B, slots_B = inputs[:, :4].T.contiguous()
        attention = RowAttention(inputs[:, 4:], places_B, self._decoder.windows, self._decoder.dtype)
        self._storage.compute(Tokens(ids_B, positions_B), slots_B, attention, lora)
