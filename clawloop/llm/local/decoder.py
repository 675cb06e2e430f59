"""The fast path's forward pass for models built like Llama, with its KV cache and CUDA graphs.

Sampling and training share it. It runs an unpadded list of tokens on the model's own weights. LoRA is
added beside them and never merged, so they cannot drift, and bfloat16 cannot round an update away.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from torch.utils.checkpoint import checkpoint

from clawloop.core.errors import RunStopped, describe
from clawloop.llm.local.attention import Indices, RowAttention, Shape, Span, TiledAttention
from clawloop.llm.local.lora import Factors, Lora, text_prefix
from clawloop.llm.local.products import Frozen, working_dtype

logger = logging.getLogger(__name__)


ARCHITECTURES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text"}
    | {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
)
VISION_ARCHITECTURES = frozenset(
    {"idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3"}
)

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""(layer number, query_TGHD, keys and values of the same tokens as 2GTD) -> output_TGHD."""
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
    for setting in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, setting, None):
            return f"the setting {setting}"
    ropes = config.rope_parameters  # Gemma 3 has one for each type of layer
    for rope in [ropes] if "rope_type" in ropes else ropes.values():
        if rope["rope_type"] in ("dynamic", "longrope"):
            return f"a RoPE that changes with length ({rope['rope_type']})"
    return None


class _Projection:
    """Linear layers of one input as one matrix. It takes their weights, so that nothing is held twice."""

    def __init__(self, layer: nn.Module, prefix: str, *names: str) -> None:
        self.parts: dict[str, Any] = {f"{prefix}.{name}": layer.get_submodule(name) for name in names}
        parts = list(self.parts.values())
        self.frozen = Frozen(torch.cat([part.weight for part in parts]))
        self.dtype, self._device = self.frozen.dtype, parts[0].weight.device
        self.bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts]).to(self.dtype)
        for part in parts:
            part.weight = None

    def fuse(self, lora: Lora) -> Factors | None:
        if not self.parts.keys() & lora.factors.keys():
            return None
        empty = partial(torch.empty, device=self._device)
        factors = [
            lora.factors.get(name) or Factors(empty(0, part.in_features), empty(part.out_features, 0))
            for name, part in self.parts.items()
        ]
        down = torch.cat([factor.down for factor in factors])
        up = torch.block_diag(*(factor.up for factor in factors)) * lora.scale
        return Factors(down.to(self.dtype), up.to(self.dtype))

    def __call__(self, x_TI: Tensor, lora: Factors | None) -> Tensor:
        if lora:  # the large product comes last, so that a recomputed layer stops before its final one
            return self.frozen(x_TI, linear(linear(x_TI, lora.down), lora.up, self.bias))
        return self.frozen(x_TI) if self.bias is None else self.frozen(x_TI) + self.bias


class _Norm:
    """An RMS norm. Gemma stores its weight less 1, and applies it in float32."""

    def __init__(self, norm: Any, is_gemma: bool, gain: float = 1.0) -> None:
        weight = 1 + norm.weight.float() if is_gemma else norm.weight.to(working_dtype(norm.weight))
        self._weight, self._epsilon = weight * gain, norm.eps if is_gemma else norm.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.to(self._weight.dtype), x.shape[-1:], self._weight, self._epsilon).to(x.dtype)


def _unchanged(x: Tensor) -> Tensor:
    return x


class Layer:
    def __init__(self, layer: Any, prefix: str, config: Any) -> None:
        attention, is_gemma = layer.self_attn, config.model_type == "gemma3_text"
        self.window: int | None = None
        if config.model_type != "llama":
            self.window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.rope = (attention.layer_type,) if is_gemma else ()
        """The arguments that select this layer's table from the model's RoPE."""
        self._rotates = getattr(attention, "use_rope", True)
        self.projections = (
            _Projection(layer, prefix, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            _Projection(layer, prefix, "self_attn.o_proj"),
            _Projection(layer, prefix, "mlp.gate_proj", "mlp.up_proj"),
            _Projection(layer, prefix, "mlp.down_proj"),
        )
        self._activation = layer.mlp.act_fn
        self._heads = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
        self._before_attention = _Norm(layer.input_layernorm, is_gemma)
        self._before_mlp = second = _Norm(layer.post_attention_layernorm, is_gemma)
        self._after_attention: Callable[[Tensor], Tensor] = _unchanged
        self._after_mlp: Callable[[Tensor], Tensor] = _unchanged
        if is_gemma:
            self._after_attention = second
            self._before_mlp = _Norm(layer.pre_feedforward_layernorm, is_gemma)
            self._after_mlp = _Norm(layer.post_feedforward_layernorm, is_gemma)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            gain = attention.scaling * attention.head_dim**0.5  # attention divides by this root
            self._head_norms = _Norm(attention.q_norm, is_gemma, gain), _Norm(attention.k_norm, is_gemma)

    def before(self, x_TE: Tensor, cos: Tensor, sin: Tensor, lora: Factors | None) -> tuple[Tensor, Tensor]:
        """Return the queries, and the stacked keys and values, for attention."""
        n_query, n_key, size = self._heads
        heads_TND = self.projections[0](self._before_attention(x_TE), lora).unflatten(1, (-1, size))
        rotated, value = heads_TND.split([n_query + n_key, n_key], dim=1)
        if self._head_norms:
            parts = zip(rotated.split([n_query, n_key], dim=1), self._head_norms, strict=True)
            rotated = torch.cat([norm(part) for part, norm in parts], dim=1)
        if self._rotates:
            rotated = torch.addcmul(rotated * cos, rotated.roll(size // 2, -1), sin)
        query, key = rotated.split([n_query, n_key], dim=1)
        return query.unflatten(1, (n_key, -1)), torch.stack([key, value]).transpose(1, 2)

    def after(self, x_TE: Tensor, attended_TGHD: Tensor, lora: Sequence[Factors | None]) -> Tensor:
        _, out, gate_up, down = self.projections
        x_TE = x_TE + self._after_attention(out(attended_TGHD.flatten(1), lora[1]))
        gate, up = gate_up(self._before_mlp(x_TE), lora[2]).chunk(2, dim=1)
        return x_TE + self._after_mlp(down(self._activation(gate) * up, lora[3]))


class Decoder:
    def __init__(self, network: Any) -> None:
        self._body, config = network.get_decoder(), network.config.get_text_config()
        prefix = text_prefix(network)
        self.weight_bytes: int = sum(parameter.nbytes for parameter in network.parameters())
        self.layers = [
            Layer(layer, f"{prefix}layers.{n}", config) for n, layer in enumerate(self._body.layers)
        ]
        for parameter in network.parameters():
            if parameter.is_cpu:  # any view of the weights' file would keep all of it mapped
                parameter.data = parameter.data.clone()
        self.halted = False
        """Whether to end the pass at the next layer, forward or backward. Any thread may set it."""
        self.head: Tensor = network.lm_head.weight
        self.logits = Frozen(self.head)
        self.device, self.dtype = self.head.device, working_dtype(self.head)
        size, n_key = self._body.layers[0].self_attn.head_dim, config.num_key_value_heads
        windows = frozenset(layer.window for layer in self.layers)
        self.shape = Shape(n_key, config.num_attention_heads // n_key, size, windows, self.device, self.dtype)
        self.sees_whole_images: bool = network.config.model_type == "gemma3"
        """Whether an image's tokens also attend to its later ones, so that no step may end inside it."""
        self._norm = _Norm(self._body.norm, config.model_type == "gemma3_text")
        self._signs = torch.tensor([-1, 1]).repeat_interleave(size // 2).to(self.device, self.dtype)

    def attention(self, spans: Sequence[Span], ids_T: Indices) -> TiledAttention:
        """Return the attention for the new tokens of `spans`, which are `ids_T`."""
        ahead_T = np.zeros_like(ids_T)
        if self.sees_whole_images:
            places_N = np.flatnonzero(ids_T < 0)
            ends = places_N[np.diff(places_N, append=-1) != 1]
            ahead_T[places_N] = ends[ends.searchsorted(places_N)] - places_N
        return TiledAttention(spans, ahead_T, self.shape)

    def fuse(self, lora: Lora | None) -> FusedLora:
        return [[part.fuse(lora) if lora else None for part in layer.projections] for layer in self.layers]

    def __call__(self, tokens: Tokens, attend: Attend, lora: FusedLora, recompute: float = 0) -> Tensor:
        """Return the hidden states that `head` reads.

        `recompute` is the share of layers that the backward pass computes again, to save memory.
        """
        ids_T, positions, features_DNE = tokens
        x_TE = self._body.embed_tokens(ids_T.clamp(min=0)).to(self.dtype)
        deeper_DNE: Sequence[Tensor] = ()
        if features_DNE is not None:
            places_N = (ids_T < 0).nonzero().flatten()
            x_TE[places_N], *deeper_DNE = features_DNE.to(x_TE.dtype)
        tables = {}
        for rope in {layer.rope for layer in self.layers}:
            cos, sin = self._body.rotary_emb(x_TE, positions[..., None, :], *rope)
            tables[rope] = cos.transpose(0, 1), sin.transpose(0, 1) * self._signs

        def run(n: int, x_TE: Tensor) -> Tensor:
            layer = self.layers[n]
            return layer.after(x_TE, attend(n, *layer.before(x_TE, *tables[layer.rope], lora[n][0])), lora[n])

        for n in range(len(self.layers)):
            is_recomputed = n < recompute * len(self.layers)
            x_TE = checkpoint(run, n, x_TE, use_reentrant=False) if is_recomputed else run(n, x_TE)
            if n < len(deeper_DNE):
                x_TE = x_TE.index_add(0, places_N, deeper_DNE[n])
            self._stop_if_halted()
            if x_TE.requires_grad:
                x_TE.register_hook(self._stop_if_halted)
        return self._norm(x_TE)

    def _stop_if_halted(self, *_: Tensor) -> None:
        if self.halted:
            raise RunStopped("the run has ended")


MAX_TOKENS = 2**17
USUAL_BYTES = 2**31
FREE_SHARE = 0.3


def affordable_tokens(decoder: Decoder) -> int:
    """Return the cache's capacity. Old prompts fill it in time, so on a CPU it suits the model's size."""
    numbers = len(decoder.layers) * decoder.shape.numbers + decoder.head.shape[1]
    budget = USUAL_BYTES
    if decoder.device.type == "cuda":
        budget = int(torch.cuda.mem_get_info(decoder.device)[0] * FREE_SHARE)
    elif decoder.device.type == "cpu":
        budget = max(budget, min(decoder.weight_bytes, int(psutil.virtual_memory().available * FREE_SHARE)))
    return min(MAX_TOKENS, budget // (numbers * decoder.dtype.itemsize))


class Storage:
    def __init__(self, decoder: Decoder, capacity: int) -> None:
        # On a CPU, a slot takes no memory until it is written.
        empty, shape = partial(decoder.head.new_empty, dtype=decoder.dtype), decoder.shape
        self.spare_slot = capacity
        """The slot that padding rows write to."""
        self.hidden = empty(capacity + 1, decoder.head.shape[1])
        self._memory = [empty(2, shape.key_heads, capacity + 1, shape.size) for _ in decoder.layers]
        self._decoder = decoder

    @torch.inference_mode()
    def compute(
        self,
        tokens: Tokens,
        slots_T: Tensor,
        attention: Callable[[Tensor, Tensor, int | None], Tensor],
        lora: FusedLora,
    ) -> None:
        """Fill the slots of new tokens."""

        def attend(layer: int, query: Tensor, new: Tensor) -> Tensor:
            memory = self._memory[layer]
            memory[:, :, slots_T] = new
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
        attention = RowAttention(inputs[:, 4:], places_B, self._decoder.shape)
        self._storage.compute(Tokens(ids_B, positions_B), slots_B, attention, lora)
