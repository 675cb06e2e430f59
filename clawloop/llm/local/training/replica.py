"""One process's part in an update: log-probabilities, the loss, and the gradient of its micro-batches."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from clawloop.config.weights import WeightsConfig
from clawloop.core.episode import Turn
from clawloop.llm.local.decoder import Decoder, Tokens
from clawloop.llm.local.lora import Layout, Lora, applied
from clawloop.llm.local.model import LocalModel
from clawloop.llm.local.products import blocks_of, product
from clawloop.llm.local.sampler import forward_inputs
from clawloop.llm.local.training.packing import MicroBatch, PackedTurns, inputs
from clawloop.llm.local.vision import Vision, decoder_inputs


def policy_loss(logprob: Tensor, sampled_logprob: Tensor, advantage: Tensor, config: WeightsConfig) -> Tensor:
    """Return GRPO's clipped loss per token.

    The ratio is against the sampler's own probabilities, which also corrects for its rounding.
    """
    ratio = (logprob - sampled_logprob).exp()
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -torch.minimum(ratio * advantage, clipped * advantage)


def divergence(logprob: Tensor, base_logprob: Tensor) -> Tensor:
    """Return an estimate of the KL divergence from the base model that is never negative."""
    gap = base_logprob - logprob
    return gap.expm1() - gap


CPU_LOGITS = 2**21
GPU_LOGITS = 2**27


def logprobs(
    model: LocalModel, turns: Sequence[Turn], lora: Lora | None, temperature: float, recompute: float = 0
) -> Tensor:
    """Return the log-probability of each sampled token, turn after turn."""
    if model.decoder:
        return _shared(model.decoder, model.vision, PackedTurns.of(turns), lora, temperature, recompute)
    with applied(lora, model.network):
        return _padded(model, turns, temperature)


def _shared(
    decoder: Decoder,
    vision: Vision | None,
    packed: PackedTurns,
    lora: Lora | None,
    temperature: float,
    recompute: float,
) -> Tensor:
    attention = decoder.attention(packed.spans, packed.ids)
    images = [
        vision.of_prompt(t.prompt_ids, t.images) if vision and t.images else None for t in packed.owners
    ]
    positions, features = decoder_inputs(packed.spans, images, decoder.device)
    pairs, places = np.unique([packed.sources, packed.targets], axis=1, return_inverse=True)
    ids_T, positions_T, sources_N, targets_N, places_S = (
        torch.tensor(array, device=decoder.device)
        for array in (packed.ids, positions, *pairs, places.ravel())
    )

    def attend(layer: int, query: Tensor, memory: Tensor) -> Tensor:
        return attention(query, memory, decoder.layers[layer].window)

    hidden_TE = decoder(Tokens(ids_T, positions_T, features), attend, decoder.fuse(lora), recompute)
    head: Any = _ChunkedHead.apply
    logprob_N: Tensor = head(hidden_TE[sources_N], decoder.head, targets_N, temperature)
    return logprob_N[places_S]


class _ChunkedHead(torch.autograd.Function):
    """The frozen output head and log-softmax, a part of the vocabulary at a time, so that it is read once.

    Each row's gradient is summed while its logits are at hand, so they are neither kept nor computed twice.
    The target stays out of the sums, so that a token that is nearly certain keeps its small gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden_NE: Tensor, head_VE: Tensor, targets_N: Tensor, temperature: float
    ) -> Tensor:
        width = max(1, (CPU_LOGITS if hidden_NE.is_cpu else GPU_LOGITS) // max(hidden_NE.shape))
        others_NE = torch.zeros_like(hidden_NE, dtype=torch.float32)  # their rows of the head, weighted
        others_N1 = target_N1 = others_NE.new_zeros(len(hidden_NE), 1)
        top_N1 = others_N1 - torch.inf
        for start, head_CE in zip(count(0, width), blocks_of(head_VE, width, hidden_NE.dtype)):
            logits_NC = product(hidden_NE, head_CE).float().div_(temperature)
            previous_N1, top_N1 = top_N1, top_N1.maximum(logits_NC.amax(1, keepdim=True))
            column_N1 = (targets_N[:, None] - start).clamp(0, len(head_CE) - 1)
            is_here_N1, found_N1 = column_N1 + start == targets_N[:, None], logits_NC.gather(1, column_N1)
            target_N1 = found_N1.where(is_here_N1, target_N1)
            odds_NC = logits_NC.scatter_(1, column_N1, found_N1.masked_fill(is_here_N1, -torch.inf))
            odds_NC, rescale_N1 = odds_NC.sub_(top_N1).exp_(), (previous_N1 - top_N1).exp()
            others_N1 = others_N1 * rescale_N1 + odds_NC.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                others_NE.mul_(rescale_N1).add_(product(odds_NC.to(head_CE.dtype), head_CE.T))
        total_N1 = others_N1 + (target_N1 - top_N1).exp()
        ctx.save_for_backward((others_N1 * head_VE[targets_N] - others_NE) / (total_N1 * temperature))
        return (target_N1 - top_N1 - total_N1.log()).flatten()

    @staticmethod
    def backward(ctx: Any, gradient_N: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * gradient_N[:, None], None, None, None


def _padded(model: LocalModel, turns: Sequence[Turn], temperature: float) -> Tensor:
    network = model.network
    rows = [torch.tensor(inputs(turn), device=network.device) for turn in turns]
    mask_BT = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    given = forward_inputs(
        pad_sequence(rows, batch_first=True), [turn.images for turn in turns], model.vision
    )
    predicts_BT = mask_BT.bool()
    for row, turn in zip(predicts_BT, turns, strict=True):
        row[: len(turn.prompt_ids) - 1] = False
    if "logits_to_keep" in inspect.signature(network.forward).parameters:  # a prompt's would take gigabytes
        given["logits_to_keep"] = predicts_BT.any(0).nonzero().flatten()
        predicts_BT = predicts_BT[:, given["logits_to_keep"]]
    logits_BTV = network(**given, attention_mask=mask_BT, use_cache=False).logits
    targets_S1 = torch.tensor(
        [[token] for turn in turns for token in turn.sampled_ids], device=network.device
    )
    logprob_SV: Tensor = (logits_BTV[predicts_BT].float() / temperature).log_softmax(-1)
    return logprob_SV.gather(1, targets_S1).flatten()


@dataclass(frozen=True)
class Objective:
    config: WeightsConfig | None
    """GRPO's settings, or None for the supervised loss."""
    temperature: float
    layout: Layout


class Replica:
    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self.parameters = self.gradient = torch.empty(0)

    def begin(self, objective: Objective) -> None:
        """Take the leader's parameters."""
        self._objective = objective
        if not self._model.group.leads:
            self.parameters = torch.empty(objective.layout.size, device=self._model.network.device)
        self._model.group.broadcast(self.parameters)
        self.gradient = torch.zeros_like(self.parameters)

    def accumulate(self, batch: MicroBatch | None) -> list[float] | None:
        """Add a micro-batch's gradient and return its `_terms`. Returns None if it runs out of memory."""
        if batch is None:
            return [0.0, 0.0, 0.0]
        parameters = self.parameters.detach().requires_grad_()
        try:
            terms = self._terms(batch, parameters)
            self.gradient += torch.autograd.grad(terms[0], parameters)[0]
        except (RuntimeError, MemoryError) as error:
            if _is_out_of_memory(error):
                return None
            raise
        return terms.tolist()

    def finish(self, _: None) -> None:
        """Leave the sum of all gradients with the leader."""
        self._model.group.reduce(self.gradient)

    def _terms(self, batch: MicroBatch, parameters: Tensor) -> Tensor:
        """Return the loss, the KL divergence and the distance from the sampler, each summed over tokens."""
        config, temperature = self._objective.config, self._objective.temperature
        turns = [item.turn for item in batch.turns]
        per_token = [(item.advantage, item.weight) for item in batch.turns for _ in item.turn.sampled_ids]
        advantage, weight = torch.tensor(per_token, device=parameters.device).unbind(1)
        base = logprobs(self._model, turns, None, temperature) if config and config.kl else None
        lora = self._objective.layout.view(parameters)
        logprob = logprobs(self._model, turns, lora, temperature, batch.recompute)
        if config is None:
            return pad(-(weight * logprob).sum()[None], (0, 2))
        sampled = logprob.new_tensor([old for turn in turns for old in turn.logprobs])
        kl = torch.zeros_like(logprob) if base is None else divergence(logprob, base)
        loss = weight * (policy_loss(logprob, sampled, advantage, config) + config.kl * kl)
        return torch.stack([loss.sum(), kl.detach().sum(), (logprob.detach() - sampled).abs().sum()])


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means out of memory. Only CUDA has a class for it."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)
