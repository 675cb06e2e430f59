"""GEPA on clawloop's own environment, clients and splits, so that only the learner differs."""

import asyncio
from pathlib import Path

import gepa
from gepa.core.adapter import EvaluationBatch

from clawloop import Task, TrainConfig
from clawloop.agent.policy import Policy
from clawloop.config.train import BudgetConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.episode import Episode
from clawloop.core.messages import text_of
from clawloop.learn.measure import Measurement, Played
from clawloop.llm.factory import Clients, open_clients
from clawloop.llm.ledger import Ledger
from clawloop.resume import new_splits
from clawloop.rollout.engine import Engine, Job
from clawloop.rollout.local import open_local_engine
from clawloop.validation import set_up


class Bridge:
    """A GEPA adapter that plays each batch concurrently, which its default one does not."""

    propose_new_texts = None

    def __init__(self, engine: Engine, clients: Clients) -> None:
        self.episodes = 0
        self._engine, self._clients = engine, clients
        self._slots = asyncio.Semaphore(engine.max_concurrency)

    async def play(self, tasks: list[Task], prompt: str) -> list[Episode]:
        async def one(task: Task) -> Episode:
            self.episodes += 1
            async with self._slots:
                return await self._engine.play(Job(task, Policy(prompt), self.episodes))

        return await asyncio.gather(*map(one, tasks))

    def evaluate(self, batch: list[Task], candidate: dict, capture_traces: bool = False) -> EvaluationBatch:
        episodes = self._clients["task"].wait_for(self.play(batch, candidate["prompt"]))
        outputs, scores = [text_of(e.messages[-1]) for e in episodes], [e.reward or 0.0 for e in episodes]
        return EvaluationBatch(outputs, scores, episodes if capture_traces else None)

    def make_reflective_dataset(self, candidate: dict, batch: EvaluationBatch, components: list) -> dict:
        rows = [
            {
                "Inputs": text_of(episode.messages[0]),
                "Generated Outputs": output,
                "Feedback": episode.feedback or "Correct.",
            }
            for episode, output in zip(batch.trajectories, batch.outputs, strict=True)
        ]
        return {"prompt": rows}

    def reflect(self, prompt: str) -> str:
        return self._clients["reflector"].chat_sync([{"role": "user", "content": prompt}]).content


class Silent:
    def log(self, message: str) -> None:
        pass


async def run_gepa(config: TrainConfig, calls: int, **settings: object) -> dict:
    """Optimise until `calls` are spent (it may overshoot), then play the test split."""
    setup, ledger = set_up(config), Ledger(BudgetConfig())
    async with (
        open_clients(setup.clients(), ledger) as clients,
        open_local_engine(setup.builder, setup.config, clients, Path()) as engine,
    ):
        splits, bridge = new_splits(setup, engine.tasks), Bridge(engine, clients)
        result = await in_thread(
            lambda: gepa.optimize(
                {"prompt": config.system_prompt},
                splits["train"],
                splits["val"],
                adapter=bridge,
                reflection_lm=bridge.reflect,
                stop_callbacks=lambda state: ledger.usage.calls >= calls,
                logger=Silent(),
                seed=config.seed,
                **settings,
            )
        )
        prompt, spent = result.best_candidate["prompt"], ledger.usage.calls
        test = Measurement(splits["test"], list(map(Played.of, await bridge.play(splits["test"], prompt))))
    return {"prompt": prompt, "test": test.score.reward, "calls": spent, "episodes": bridge.episodes}
