"""Gives the agent nearest examples before the other learners start. `agent/nearest.py` shows them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from pydantic import BaseModel

from clawloop.agent.embedder import Embedder
from clawloop.agent.embedding import embed_ahead
from clawloop.agent.examples import answered_chat, asking, example_from, example_of
from clawloop.agent.nearest import Layout, NearestExamples
from clawloop.agent.policy import Policy
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, install_command
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.envs.protocol import Needs
from clawloop.learn.embeddings import embedder_for, embedding_extras
from clawloop.learn.examples.choosing import FIRST, FIRST_BATCH, MAX_TASKS, Chooser
from clawloop.learn.examples.gathering import Likeness, best_likeness, nearest_examples
from clawloop.learn.experience import Experience
from clawloop.learn.form.learner import FormLearner
from clawloop.learn.learner import FAILING_SHARE, AddOn, Block, Estimate, Extras, Summary, Workload
from clawloop.llm.vectors import LOCAL_MODEL
from clawloop.measure.held_out import HeldOutTest
from clawloop.rollout.engine import Job
from clawloop.runs.directory import RunDir
from clawloop.runs.layout import EMBEDDINGS
from clawloop.runs.result import Result
from clawloop.runs.writer import RunWriter

BUDGET_SHARE = 0.5
"""The share of what the tests leave that choosing may spend, or else enough for one comparison."""
ONE_STEP = 20
"""The episodes that choosing always leaves to the other learners."""
_SAMPLED, _MAX_LOOKED_UP = 50, 10_000


class ExamplesMemory(BaseModel):
    max_episodes: float | None = None
    """What choosing may spend. It is stored, so that a run that is cut off decides the same."""
    is_done: bool = False


class ExamplesLearner(AddOn):
    """Is part of every run, since one that asks for no examples may inherit some."""

    name = "examples"

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterator[str]:
        if config.playbook.fixed_nearest and not needs.examples:
            yield f"playbook.nearest_examples: the tasks of {config.env_type} cannot be examples; set it to 0"

    @staticmethod
    def check_tasks(workload: Workload) -> None:
        if workload.config.playbook.fixed_nearest and not (workload.policy.nearest or workload.has_expert):
            raise ConfigError(
                "playbook.nearest_examples: no train task has a text input and a known reply to show; "
                "give the tasks answers, add llm_clients.teacher, or set it to 0"
            )

    @staticmethod
    def may_change(run: RunWriter) -> list[str]:
        """An embedder that has never answered may be replaced."""
        file = run.path / EMBEDDINGS
        return ["llm_clients.embedder"] if file.is_file() and not file.stat().st_size else []

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        if not (workload.has_expert and workload.config.playbook.fixed_nearest):
            return Estimate()
        unknown = workload.labelled("train") - workload.known_answers
        return Estimate(episodes=unknown, least_episodes=unknown, expert_tasks=FAILING_SHARE * unknown)

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        config, train = workload.config, workload.splits["train"] if workload.splits else []
        chooses, k, nearest = _chooses(config, train), config.playbook.fixed_nearest, workload.policy.nearest
        if not nearest and (chooses or k):  # so far, only known answers can count
            nearest = nearest_examples(
                islice(([t] for t in train if answered_chat(t)), _SAMPLED), k or FIRST.k
            )
        if not (nearest or (workload.unlabelled["train"] and (chooses or k))):
            return Extras()
        tokens = nearest.tokens if nearest else 0
        embedding = embedding_extras(workload) if chooses or k or (nearest and nearest.embedder) else Extras()
        calls, lines = embedding.calls, embedding.lines
        sent = "rows are sent with requests, as examples" + f" of about {tokens:,} tokens a call" * bool(
            tokens
        )
        if not chooses:
            return Extras(calls=calls, prompt_tokens=tokens, lines=[f"Your {sent}.", *lines])
        line = f"If it helps on val, your {sent}. playbook.max_examples=0 keeps them out."
        episodes = min(workload.sizes["val"], MAX_TASKS) * ((config.splits.folds or 0) + 1)
        return Extras(calls=calls + workload.calls(episodes), lines=[line, *lines])

    @staticmethod
    def first_policy(config: TrainConfig, train: Sequence[Task], policy: Policy, has_expert: bool) -> Policy:
        if not (k := config.playbook.fixed_nearest):
            return policy
        if has_expert:  # `prepare` finds them by running episodes
            return replace(policy, nearest=None)
        return replace(policy, nearest=nearest_examples(clusters_of(train), k, inherited=policy.nearest))

    async def before_baseline(self, test: HeldOutTest) -> None:
        if not self.is_dry_run:
            await embed_ahead(self.clients.get("embedder"), test.checkpoint.start.student, test.tasks)

    async def prepare(self, experience: Experience) -> None:
        """Settle the examples. Once stored they stay, since every later episode is keyed on them."""
        state, k = self.state, self.config.playbook.fixed_nearest
        memory = state.memory(self.name, ExamplesMemory)
        if memory.is_done or (state.policy.nearest and not state.checkpoint.edition):
            if (nearest := state.policy.nearest) and nearest.embedder:
                await self._embedder(experience, nearest)  # from the cache, for learners that cannot wait
            return
        chooses = _chooses(self.config, experience.train)
        if chooses and self.is_dry_run:  # mocks cannot choose, so only a written `auto` gets examples
            k, chooses = FIRST.k * ("nearest_examples" in self.config.playbook.model_fields_set), False
        if not (k or chooses):
            return
        experience.budget.reserve_for(state.policy)
        if k:
            if nearest := state.policy.nearest or await self._with_successes(experience, k):
                likeness = await self._likeness(experience, nearest)
                state.adopt(
                    replace(state.policy, nearest=likeness.given_to(nearest) if likeness else nearest)
                )
        else:
            await self._choose(experience, memory)
        memory.is_done = True
        state.save()

    async def nearest_answers(
        self, experience: Experience, policy: Policy, asked: Sequence[Task]
    ) -> dict[str, str]:
        """Return the answer of the row nearest to each task, by id, even if the policy shows no examples."""
        nearest = None if policy.nearest and policy.nearest.is_fixed else policy.nearest
        if not nearest and (nearest := nearest_examples(clusters_of(experience.train[:_MAX_LOOKED_UP]), 1)):
            likeness = await self._likeness(experience, nearest, is_quiet=True)
            nearest = likeness.given_to(nearest) if likeness else nearest
        if not nearest:
            return {}
        await embed_ahead(self.clients.get("embedder"), Policy(nearest=nearest), asked)
        chats = {task.id: chat for task in asked if (chat := asking(task))}
        nearest = nearest.with_layout(Layout(1))
        return {id: found[0].answer for id, chat in chats.items() if (found := nearest.choose(chat, id))}

    async def _with_successes(self, experience: Experience, k: int) -> NearestExamples | None:
        """With an expert, show a task that has no known answer by a success on it."""
        state, successes = self.state, {}
        baseline = state.checkpoint.start.student
        if (
            self.config.playbook.fixed_nearest
            and experience.expert
            and (unknown := [task for task in experience.train if not example_of(task)])
        ):
            state.emit(PhaseStarted("Finding worked examples"))
            experience.budget.reserve_for(baseline)
            successes = await experience.successes([Job(task, baseline) for task in unknown])
        turns = {id: example for id, episode in successes.items() if (example := example_from(episode))}
        if not (nearest := nearest_examples(clusters_of(experience.train), k, turns, baseline.nearest)):
            state.emit(Notice("No nearest examples: no train task has a known answer, or a success in text."))
        return nearest

    async def _choose(self, experience: Experience, memory: ExamplesMemory) -> None:
        """Adopt the layout that does best on val, if any helps.

        Val's rows join the examples first. No task is shown itself, so val still judges fairly, and later
        learners can reuse its episodes.
        """
        state, budget, start = self.state, experience.budget, self.state.policy
        if not (nearest := nearest_examples(clusters_of(experience.readable), FIRST.k, None, start.nearest)):
            return
        if not (likeness := await self._likeness(experience, nearest)):
            return
        if memory.max_episodes is None and budget.is_capped:
            left = min(budget.episodes_left(start), 10**9)
            share = min(max(BUDGET_SHARE * left, 2 * FIRST_BATCH), left - ONE_STEP)
            memory.max_episodes = share if experience.max_iterations else left
            state.save()
        state.emit(PhaseStarted("Trying nearest examples on val"))
        chooser = Chooser(
            experience, start, memory.max_episodes, FormLearner(self.config, self.clients, state)
        )
        await chooser.choose(likeness.given_to(nearest), likeness, self.config.playbook.max_tokens)
        spent = counted(chooser.episodes, "episode")
        if chooser.best is start or not (best := chooser.best.nearest):
            finding = f"showed no gain on val, in {spent}" if chooser.has_compared else "were not tried"
            remedy = (
                ""
                if chooser.has_compared
                else "; that takes a new run with a higher budget or playbook.max_tokens"
            )
            state.emit(Notice(f"Nearest examples from these rows {finding}{remedy}."))
            return
        state.adopt(chooser.best)
        shown = f"the same {best.k}" if best.is_fixed else best.layout
        state.emit(Notice(f"Of {len(nearest.examples):,} rows, a request gets {shown}. It took {spent}."))

    async def _likeness(
        self, experience: Experience, nearest: NearestExamples, *, is_quiet: bool = False
    ) -> Likeness | None:
        """Return the best way to find these examples, or None in a dry run."""
        if self.is_dry_run:
            return None
        embedder = await self._embedder(experience, nearest) if self._may_embed(experience) else None
        likeness = await in_thread(best_likeness, nearest, embedder)
        if embedder and not (likeness.embedder or is_quiet):
            self.state.emit(Notice(f"N-grams find better neighbours on train than {embedder.model} does."))
        return likeness

    def _may_embed(self, experience: Experience) -> bool:
        """Whether rows may go to the embedder. A server gets them only if the plan has said so."""
        client, playbook = self.clients.get("embedder"), self.config.playbook
        is_planned = playbook.fixed_nearest or _chooses(self.config, experience.train)
        return bool(is_planned or (client and client.config.provider == "local"))

    async def _embedder(self, experience: Experience, nearest: NearestExamples) -> Embedder | None:
        """Return the embedder, which then knows every task: one call for many is cheaper than one each."""
        tested = experience.budget.baseline.tasks if experience.budget.baseline else ()
        chats = [each.messages for each in nearest.examples]
        chats += [example for task in experience.val if (example := example_of(task))]
        chats += [chat for task in (*experience.train, *experience.val, *tested) if (chat := asking(task))]
        return await embedder_for(
            [*map(nearest.question, chats)], self.clients, experience, self.state, nearest.embedder
        )

    @staticmethod
    def describe(policy: Policy, result: Result) -> None:
        result.nearest_examples = policy.nearest.k if policy.nearest else 0

    @staticmethod
    def advice(workload: Workload, train: Sequence[Task], run: RunDir) -> Iterator[str]:
        nearest = run.checkpoint().policy.nearest
        if nearest and not (
            nearest.embedder or nearest.is_fixed or "embedder" in workload.config.llm_clients
        ):
            yield (
                f"llm_clients.embedder: {{provider: local, model: {LOCAL_MODEL}}} often finds better "
                f"examples than n-grams do; it needs {install_command('embed')}"
            )

    @staticmethod
    def summary(result: Result) -> Summary:
        k = result.nearest_examples
        row = k and f"up to {k} of your rows, with each request"
        return Summary(learned={"Examples": row}, changes_agent=bool(k))

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        if not (nearest := policy.nearest):
            return Block()
        count = f"{nearest.k:,} of {len(nearest.examples):,}"
        kind = "fixed" if nearest.is_fixed else "nearest"
        return Block(stats={f"{kind.title()} examples": count}, source=f"the {kind} examples")


def _chooses(config: TrainConfig, train: Sequence[Task]) -> bool:
    """Whether the run chooses examples on val. Unless `auto` is written out, only where it learns prompts."""
    playbook = config.playbook
    if playbook.nearest_examples != "auto" or not playbook.max_examples:
        return False
    learns_prompts = config.mode != "weight" and config.n_iterations > 0
    is_asked_for = "nearest_examples" in playbook.model_fields_set
    return is_asked_for or (learns_prompts and not any(task.is_logged for task in train))
