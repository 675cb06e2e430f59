"""Gathering the train tasks that a request's nearest examples are chosen from. `agent/nearest.py` chooses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, mode

from clawloop.agent.examples import example_from, example_of
from clawloop.agent.nearest import KnownAnswer, NearestExamples, question_of
from clawloop.agent.policy import Policy
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import Message
from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.envs.protocol import Needs
from clawloop.learn.experience import Experience
from clawloop.learn.learner import FAILING_SHARE, AddOn, Block, Estimate, Extras, Summary, Workload
from clawloop.measure.intervals import sign_flip_z
from clawloop.rollout.engine import Job
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import read_records
from clawloop.runs.layout import EPISODES
from clawloop.runs.result import Result

CLEAR_LEAD, CLEAR_Z = 0.1, 2.0
MAX_INDEXED, MAX_CHECKED = 10_000, 300


class ExamplesLearner(AddOn):
    """Is part of every run, since one that asks for no examples may inherit some, or be advised to."""

    name = "examples"

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterator[str]:
        if config.playbook.nearest_examples and not needs.examples:
            yield f"playbook.nearest_examples: the tasks of {config.env_type} cannot be examples; set it to 0"

    @staticmethod
    def check_tasks(workload: Workload) -> None:
        if workload.config.playbook.nearest_examples and not (workload.policy.nearest or workload.has_expert):
            raise ConfigError(
                "playbook.nearest_examples: no train task has a text input and a known reply to show; "
                "give the tasks answers, add llm_clients.teacher, or set it to 0"
            )

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        if not (workload.has_expert and workload.config.playbook.nearest_examples):
            return Estimate()
        unknown = workload.labelled("train") - workload.known_answers
        return Estimate(episodes=unknown, least_episodes=unknown, expert_tasks=FAILING_SHARE * unknown)

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        nearest, k = workload.policy.nearest, workload.config.playbook.nearest_examples
        if workload.has_expert and workload.splits and not nearest:  # so far, only known answers can count
            nearest = nearest_examples(clusters_of(workload.splits["train"]), k)
        if not (tokens := nearest.tokens if nearest else 0):
            return Extras()
        line = f"The nearest examples add about {tokens:,} tokens to each call."
        return Extras(prompt_tokens=tokens, lines=[line])

    @staticmethod
    def first_policy(config: TrainConfig, train: Sequence[Task], policy: Policy, has_expert: bool) -> Policy:
        if not (k := config.playbook.nearest_examples):
            return policy
        if has_expert:  # `prepare` finds them by running episodes
            return replace(policy, nearest=None)
        return replace(policy, nearest=nearest_examples(clusters_of(train), k, inherited=policy.nearest))

    async def prepare(self, experience: Experience) -> None:
        """With an expert, show a task that has no known answer by a success on it.

        Once stored, the examples stay, since every later episode is keyed on them.
        """
        state, k = self.state, self.config.playbook.nearest_examples
        if not (k and experience.expert) or state.policy.nearest:
            return
        baseline, successes = state.checkpoint.start.student, {}
        if unknown := [task for task in experience.train if not example_of(task)]:
            state.emit(PhaseStarted("Finding worked examples"))
            experience.budget.reserve_for(baseline)
            successes = await experience.successes([Job(task, baseline) for task in unknown])
        turns = {id: example for id, episode in successes.items() if (example := example_from(episode))}
        if nearest := nearest_examples(clusters_of(experience.train), k, turns, baseline.nearest):
            state.adopt(replace(state.policy, nearest=nearest))
            state.save()
        else:
            state.emit(Notice("No nearest examples: no train task has a known answer, or a success in text."))

    @staticmethod
    def describe(policy: Policy, result: Result) -> None:
        result.nearest_examples = policy.nearest.k if policy.nearest else 0

    @staticmethod
    def advice(workload: Workload, train: Sequence[Task], run: RunDir) -> Iterator[str]:
        if workload.needs.examples and not workload.config.playbook.nearest_examples:
            yield from _advise_nearest(train[:MAX_INDEXED], run)

    @staticmethod
    def summary(result: Result) -> Summary:
        k = result.nearest_examples
        row = k and f"the {k} nearest train tasks, with each request"
        return Summary(learned={"Examples": row}, changes_agent=bool(k))

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        if not (nearest := policy.nearest):
            return Block()
        count = f"{nearest.k:,} of {len(nearest.examples):,}"
        return Block(stats={"Nearest examples": count}, source="the nearest examples")


def nearest_examples(
    clusters: Iterable[Sequence[Task]],
    k: int,
    solved: Mapping[str, list[Message]] | None = None,
    inherited: NearestExamples | None = None,
) -> NearestExamples | None:
    """Return the `inherited` examples and those of these tasks, or only the former if `k` is 0.

    `solved` has the turns of tasks with no known answer, by id. A task replaces an inherited example that
    has the same question.
    """
    if not k:
        return inherited
    own = [
        KnownAnswer(task_id=task.id, cluster=number, messages=turns)
        for number, cluster in enumerate(clusters)
        for task in cluster
        if (turns := example_of(task) or (solved or {}).get(task.id))
    ]
    if inherited:
        asked, first_free = {question_of(each.messages) for each in own}, own[-1].cluster + 1 if own else 0
        kept = (each for each in inherited.examples if question_of(each.messages) not in asked)
        own[:0] = [replace(each, cluster=first_free + each.cluster) for each in kept]
    return NearestExamples(k=k, examples=tuple(own)) if own else None


def _advise_nearest(train: Sequence[Task], run: RunDir) -> Iterator[str]:
    """Compare the agent with copying the answer of the nearest other train task."""
    if (nearest := nearest_examples(clusters_of(train), k=1)) is None:
        return
    examples = {example.task_id: example.messages for example in nearest.examples}
    answers = [turns[-1]["content"] for turns in examples.values()]
    if len(set(answers)) > (1 - CLEAR_LEAD) * len(answers):
        return
    episodes = (record for _, record in read_records(run.path / EPISODES) if not record.get("by_teacher"))
    rewards = {
        e["task_id"]: e["reward"] for e in episodes if e["task_id"] in examples and e["reward"] is not None
    }
    compared_with = "the agent's"
    if not rewards:
        commonest, compared_with = mode(answers), "the commonest answer"
        rewards = {task_id: float(turns[-1]["content"] == commonest) for task_id, turns in examples.items()}
    copied, own = [], []
    for task_id, reward in list(rewards.items())[-MAX_CHECKED:]:
        *question, answer = examples[task_id]
        copied.append(any(each.messages[-1] == answer for each in nearest.choose(question, task_id)))
        own.append(reward)
    leads = [theirs - ours for theirs, ours in zip(copied, own, strict=True)]
    if fmean(leads) >= CLEAR_LEAD and sign_flip_z(leads) >= CLEAR_Z:
        yield (
            f"playbook.nearest_examples=4 is likely to help: on {len(leads)} train tasks, the most similar "
            f"task's answer scores {fmean(copied):.2f}, and {compared_with} {fmean(own):.2f}"
        )
