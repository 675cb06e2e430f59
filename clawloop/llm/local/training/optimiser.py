"""The state of training, and the updates that change it. All of it runs on the model's thread."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from clawloop.config.weights import WeightsConfig
from clawloop.core.errors import RunFailed, describe
from clawloop.llm.checkpoints import OPTIMISER_FILE
from clawloop.llm.local.lora import Lora
from clawloop.llm.local.model import LocalModel
from clawloop.llm.local.training.packing import (
    GPU_TOKENS,
    MicroBatch,
    default_limit,
    partition,
    plan_padded,
    plan_shared,
)
from clawloop.llm.local.training.replica import Objective, Replica
from clawloop.llm.local.training.weighting import WeightedTurn

logger = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Update:
    loss: float
    kl: float
    """The mean KL divergence over tokens, or 0 if it is not penalised."""
    sampler_gap: float
    """The mean distance between the sampler's log-probabilities and the trainer's."""
    gradient_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.gradient_norm)


class Optimiser:
    """AdamW on all LoRA factors as one vector. Nothing here is random but a fresh LoRA, from its seed."""

    def __init__(self, model: LocalModel, config: WeightsConfig, temperature: float, seed: int) -> None:
        self._model, self._config, self._temperature, self._seed = model, config, temperature, seed
        self._limit = config.micro_batch_tokens

    def load(self, folder: Path | None) -> None:
        """Load a checkpoint, or start from the base model."""
        config, network = self._config, self._model.network
        if folder:
            lora = Lora.read(folder, network)
        else:
            lora = Lora.fresh(network, config.rank, config.alpha, self._seed)
        self._layout = lora.layout
        self._parameters = lora.flatten()
        self._adam = torch.optim.AdamW([self._parameters], config.learning_rate, weight_decay=0, fused=True)
        if folder and (folder / OPTIMISER_FILE).exists():
            try:
                state = load_file(folder / OPTIMISER_FILE)
            except (OSError, SafetensorError) as error:
                raise RunFailed(
                    f"cannot read {folder / OPTIMISER_FILE} ({describe(error)}); restore it, or delete it "
                    "to go on with a fresh optimiser"
                ) from error
            self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: state}})

    def files(self) -> dict[str, bytes]:
        state = {name: tensor.cpu() for name, tensor in self._adam.state[self._parameters].items()}
        return self._layout.view(self._parameters).files(self._model.network) | {OPTIMISER_FILE: save(state)}

    def reinforce(self, turns: Sequence[WeightedTurn]) -> Iterator[Update | None]:
        objective = Objective(self._config, self._temperature, self._layout)
        return self._update(turns, objective, self._config.learning_rate)

    def imitate(self, turns: Sequence[WeightedTurn], learning_rate: float) -> Iterator[Update | None]:
        return self._update(turns, Objective(None, 1.0, self._layout), learning_rate)

    def _update(
        self, turns: Sequence[WeightedTurn], objective: Objective, learning_rate: float
    ) -> Iterator[Update | None]:
        """Make one update.

        Yields None after each micro-batch, so that other work can run, then the result.
        """
        group, replica = self._model.group, self._model.group.member(Replica)
        replica.parameters = self._parameters
        group.map(Replica, Replica.begin, [objective] * group.size)
        totals = np.zeros(3)
        queues = self._plan(turns)
        while any(queues):
            batches = [queue.popleft() if queue else None for queue in queues]
            results = group.map(Replica, Replica.accumulate, batches)
            totals += sum(np.array(result) for result in results if result)
            failed = [batch for batch, result in zip(batches, results, strict=True) if batch and not result]
            if failed:
                self._shrink(failed)
                left = [*failed, *(batch for queue in queues for batch in queue)]
                queues = self._plan([turn for batch in left for turn in batch.turns])
            yield None
        group.map(Replica, Replica.finish, [None] * group.size)
        self._parameters.grad = replica.gradient
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM))
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        loss, kl, gap = totals.tolist()
        tokens = sum(len(item.turn.sampled_ids) for item in turns)
        yield Update(loss, kl / tokens, gap / tokens, norm)

    def _plan(self, turns: Sequence[WeightedTurn]) -> list[deque[MicroBatch]]:
        plan = plan_shared if self._model.decoder else plan_padded
        limit = self._limit or default_limit(turns, on_cpu=self._parameters.is_cpu)
        return [deque(plan(share, limit)) for share in partition(turns, self._model.group.size)]

    def _shrink(self, failed: list[MicroBatch]) -> None:
        tokens = min(batch.tokens for batch in failed)
        if self._limit == 1:
            raise RunFailed(
                f"out of memory on one turn of {tokens} tokens; lower max_tokens, shorten the prompt, "
                "or use a smaller model or a larger device"
            )
        self._limit = max(1, min(self._limit or GPU_TOKENS, tokens) // 2)
        logger.warning("Out of memory: going on with micro-batches of %d tokens", self._limit)
