"""The trainer of `provider: local`."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from clawloop.config.weights import WeightsConfig
from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError
from clawloop.llm.local.engine import InferenceEngine, Sampling
from clawloop.llm.local.training.weighting import WeightedTurn, weigh
from clawloop.llm.trainer import Demonstration, Sample, SupervisedUpdate, Trainer, TrainOutput

if TYPE_CHECKING:
    from clawloop.llm.local.model import LocalModel
    from clawloop.llm.local.training.optimiser import Optimiser, Update


logger = logging.getLogger(__name__)

_NOT_FINITE = "the loss or its gradient was not finite; lower weights."


class LoraTrainer(Trainer):
    """A LoRA trainer on the sampler's own base weights. GRPO uses the sampler's temperature."""

    def __init__(self, engine: InferenceEngine, sampling: Sampling, config: WeightsConfig, seed: int) -> None:
        self._engine, self._sampling, self._config, self._seed = engine, sampling, config, seed
        self._optimiser: Optimiser | None = None
        self._held: Path | None = None
        """The checkpoint that the optimiser's state equals, which saves reading it back."""
        self._has_warned = False

    async def _train(self, samples: Sequence[Sample], source: Path | None, target: Path) -> TrainOutput:
        config = self._config
        weighted = weigh(samples, config.loss, self._sampling.max_tokens)
        turns = [item for item in weighted if item.advantage or config.kl]
        if not any(item.advantage for item in turns):
            same = "no episode did better or worse than those it is compared with"
            return TrainOutput(same if samples else "no episode has a reward")
        optimiser = await self._optimiser_at(source)
        updates = [await self._finish(optimiser.reinforce(turns)) for _ in range(config.updates)]
        if not all(update.is_finite for update in updates):
            return TrainOutput(f"{_NOT_FINITE}learning_rate")
        metrics = asdict(updates[0]) | {"trained_tokens": sum(len(t.turn.sampled_ids) for t in turns)}
        if not config.kl:
            del metrics["kl"]
        return await self._output(optimiser, metrics, target)

    async def _imitate(
        self, updates: Sequence[SupervisedUpdate], source: Path | None, target: Path
    ) -> TrainOutput:
        optimiser, losses, total = await self._optimiser_at(source), [], 0
        for demonstrations, learning_rate in updates:
            if turns := await self._engine.run(partial(self._turns, demonstrations)):
                tokens = sum(len(turn.sampled_ids) for turn in turns)
                weighted = [WeightedTurn(turn, 1.0, 1 / tokens) for turn in turns]
                update = await self._finish(optimiser.imitate(weighted, learning_rate))
                if not update.is_finite:
                    return TrainOutput(f"{_NOT_FINITE}warm_start_learning_rate")
                losses.append(update.loss)
                total += tokens
        if not losses:
            return TrainOutput("the model can read none of its conversations; see the warning")
        return await self._output(optimiser, {"loss": fmean(losses), "trained_tokens": total}, target)

    def _turns(self, demonstrations: Sequence[Demonstration], model: "LocalModel") -> list[Turn]:
        turns = []
        for reply in chain(*demonstrations):
            try:
                turn = reply if isinstance(reply, Turn) else model.chat.as_turn(*reply, self._sampling.prompt)
                if len(turn.prompt_ids) + len(turn.sampled_ids) > model.context:
                    raise EpisodeError(f"it is longer than the model's {model.context:,} tokens")
                turns.append(turn)
            except EpisodeError as error:
                if not self._has_warned:
                    logger.warning(
                        "The warm start leaves out a conversation, and any others like it: %s", error
                    )
                self._has_warned = True
        return turns

    async def _optimiser_at(self, source: Path | None) -> "Optimiser":
        optimiser = self._optimiser = self._optimiser or await self._engine.run(self._make_optimiser)
        held, self._held = self._held, None
        if source is None or source != held:
            await self._engine.run(lambda _: optimiser.load(source))
        return optimiser

    def _make_optimiser(self, model: "LocalModel") -> "Optimiser":
        from clawloop.llm.local.training.optimiser import Optimiser

        return Optimiser(model, self._config, self._sampling.temperature or 1.0, self._seed)

    async def _finish(self, progress: Iterator["Update | None"]) -> "Update":
        def take_turns(model: "LocalModel") -> "Update | None":
            """Train on a micro-batch, and then give any replies under way as much time."""
            started, update = time.monotonic(), next(progress)
            until = 2 * time.monotonic() - started
            while model.sampler.busy and time.monotonic() < until:
                model.sampler.step()
            return update

        while (update := await self._engine.run(take_turns)) is None:
            pass
        return update

    async def _output(self, optimiser: "Optimiser", metrics: dict[str, float], target: Path) -> TrainOutput:
        self._held = target
        return TrainOutput(metrics=metrics, files=await self._engine.run(lambda _: optimiser.files()))
