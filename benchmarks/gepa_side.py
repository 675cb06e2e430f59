"""GEPA on clawloop's own environment, clients and splits, so that only the learner differs."""

import asyncio
from itertools import islice
from pathlib import Path

import gepa
from gepa.core.adapter import EvaluationBatch
from gepa.strategies.eval_policy import FullEvaluationPolicy
from gepa.strategies.proposal_sampling import IndependentSampling

from clawloop import Task, TrainConfig
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.core.concurrency import gather, in_thread
from clawloop.core.episode import Episode
from clawloop.core.messages import text_of
from clawloop.launch.splitting import new_splits
from clawloop.launch.validation import set_up
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.rollout.engine import Engine, Job
from clawloop.rollout.local import open_local_engine


class Bridge:
    """A GEPA adapter that plays everything it is given concurrently, which the default one does not."""

    propose_new_texts = None

    def __init__(self, engine: Engine, client: LLMClient) -> None:
        self.episodes = 0
        self._engine, self._client = engine, client
        self._slots = asyncio.Semaphore(engine.max_concurrency)

    async def play(self, work: list[tuple[Task, str]]) -> list[Episode]:
        async def one(task: Task, prompt: str) -> Episode:
            self.episodes += 1
            job = Job(task, Policy(prompt), self.episodes)
            async with self._slots:
                return await self._engine.run(job)

        return await gather(one(*each) for each in work)

    def batch_evaluate(self, items: list[tuple[dict, list[Task]]]) -> list[EvaluationBatch]:
        work = [(task, candidate["prompt"]) for candidate, tasks in items for task in tasks]
        played = iter(self._client.wait_for(self.play(work)))
        batches = [list(islice(played, len(tasks))) for _, tasks in items]
        return [
            EvaluationBatch([text_of(e.messages[-1]) for e in batch], [e.reward or 0.0 for e in batch], batch)
            for batch in batches
        ]

    def evaluate(self, batch: list[Task], candidate: dict, capture_traces: bool = False) -> EvaluationBatch:
        return self.batch_evaluate([(candidate, batch)])[0]

    def make_reflective_dataset(self, candidate: dict, batch: EvaluationBatch, components: list) -> dict:
        rows = [
            {
                "Inputs": text_of(episode.messages[-2]),
                "Generated Outputs": output,
                "Feedback": episode.feedback or "Correct.",
            }
            for episode, output in zip(batch.trajectories, batch.outputs, strict=True)
        ]
        return {"prompt": rows}


class Reflector:
    def __init__(self, client: LLMClient) -> None:
        self._client = client

    def __call__(self, prompt: str) -> str:
        return self.batch_complete([[{"role": "user", "content": prompt}]])[0]

    def batch_complete(self, chats: list[list[dict]]) -> list[str]:
        return [reply.content for reply in self._client.wait_for(gather(map(self._client.chat, chats)))]


class Silent:
    def log(self, message: str) -> None:
        pass


async def run_gepa(
    config: TrainConfig, calls: int, proposals: int = 1, val: int | None = None, **settings: object
) -> dict:
    """Optimise on the first `val` val tasks, then play test with the best prompt found within `calls`.

    GEPA looks at its budget only between iterations. What the last one finds past the budget is not used.
    """
    setup, ledger = set_up(config), Ledger(BudgetConfig())
    best_after = {0: config.system_prompt}

    def is_spent(state: object) -> bool:
        if ledger.usage.calls <= calls:
            best = FullEvaluationPolicy().get_best_program(state)
            best_after[ledger.usage.calls] = state.program_candidates[best]["prompt"]
        return ledger.usage.calls >= calls

    async with (
        open_clients(setup.clients(), ledger) as clients,
        open_local_engine(setup.builder, setup.config, clients, Path()) as engine,
    ):
        splits, bridge = new_splits(setup, engine.tasks, None), Bridge(engine, clients["task"])
        await in_thread(
            lambda: gepa.optimize(
                {"prompt": config.system_prompt},
                splits["train"],
                splits["val"][:val],
                adapter=bridge,
                reflection_lm=Reflector(clients["reflector"]),
                sampling_strategy=IndependentSampling(proposals),
                stop_callbacks=is_spent,
                logger=Silent(),
                seed=config.seed,
                **settings,
            )
        )
        spent, prompt = ledger.usage.calls, best_after[max(best_after)]
        played = await bridge.play([(task, prompt) for task in splits["test"]])
    test = Measurement(splits["test"], list(map(EpisodeSummary.of, played))).score.reward
    return {
        "prompt": prompt,
        "test": test,
        "calls": spent,
        "episodes": bridge.episodes,
        "history": best_after,
    }
