"""Stored traffic as an `Experience`: a task is a recorded turn, which is replayed and judged."""

from clawloop.agent.policy import Policy
from clawloop.core.digest import digest
from clawloop.launch.invocation import Invocation
from clawloop.learn.budget import Budget
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job
from clawloop.runs.episodes import EpisodeLog
from clawloop.serve.config import LiveConfig
from clawloop.serve.directory import ServeDirectory
from clawloop.serve.judging import LiveJudge, ReplayEngine, as_episode, as_task
from clawloop.traces import samples

PROBE_SIZE = 6
"""Held-back turns that are replayed first, to learn whether the judge can grade any."""
FEWEST_HELD_BACK = 3
MAX_GROUPS = 16
"""The most groups in a weight step, which runs each of its turns several times."""
MAX_REPLAYS = 4
"""The most times that a step replays each of its turns, on average."""


class NotTestable(Exception):
    """No change could be tested now. The message says why."""


async def live_experience(
    config: LiveConfig, invocation: Invocation, directory: ServeDirectory, judge: LiveJudge, log: EpisodeLog
) -> tuple[Experience, list[samples.LiveSample]]:
    """Return the experience, and the samples that its train tasks were made from."""
    val = await directory.store.run(samples.held_back)
    if len(val) < FEWEST_HELD_BACK:
        raise NotTestable(
            f"testing a change takes {FEWEST_HELD_BACK} different held-back turns, and there are {len(val)}"
        )
    train = await directory.store.run(samples.to_study, val)
    settings, client = {"model", "temperature", "max_tokens", "extra_body"}, invocation.clients["task"]
    models = [invocation.clients[role].config.model_dump(include=settings) for role in ("task", "judge")]
    conditions = digest(models, config.serve.rubric, *client.config.keep_models)
    tasks = [as_task(sample, conditions) for sample in train]
    episodes = [as_episode(sample, directory.versions, client.config.model) for sample in train]
    embedder = invocation.clients.get("embedder")
    engine = ReplayEngine(judge, [], client, config, directory.run.path, embedder=embedder)
    runner = invocation.runner(engine, log)
    protected = [] if config.playbook.rewrite else directory.operators_entries()
    if not config.serve.examples_from_traffic:  # a removal would make room for a user's conversation
        protected += directory.state.policy.playbook.examples
    experience = Experience(
        runner,
        Budget(invocation.ledger, runner, client, directory.state.checkpoint),
        train=tasks,
        val=[as_task(sample, conditions) for sample in val],
        episodes_per_step=min(len(tasks), MAX_GROUPS) * config.weights.group_size,
        recorded=[
            each.model_copy(update={"task_id": task.id}) for each, task in zip(episodes, tasks, strict=True)
        ],
        unrated_prompts=await directory.store.run(samples.unrated_prompts),
        protected=protected,
        max_episodes=MAX_REPLAYS * (len(train) + len(val)),
        stores_prompts=False,
    )
    return experience, train


async def check_replays(experience: Experience, policy: Policy, judge: LiveJudge) -> None:
    runner = experience.runner
    rewards = await runner.rewards([Job(task, policy) for task in experience.val[:PROBE_SIZE]])
    if all(reward is None for reward in rewards):
        if judge.non_verdicts < len(rewards):
            raise runner.failure("every replay errored")
        raise NotTestable(
            f"nothing could be tested, as {runner.last_error}; name a stronger llm_clients.judge"
        )
