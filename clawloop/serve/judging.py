"""The judge's work in a server: rating served and replayed replies, and vetting what a step has learned."""

from collections.abc import Awaitable, Sequence
from statistics import fmean

from clawloop.agent.agent import Agent
from clawloop.agent.playbook import Rule
from clawloop.agent.policy import Policy
from clawloop.agent.schemas import output_of
from clawloop.agent.signed import without_thinking
from clawloop.core.concurrency import gather
from clawloop.core.digest import digest
from clawloop.core.episode import Episode
from clawloop.core.errors import ClawloopError, EpisodeError, describe
from clawloop.core.messages import Message, one_line, render, shorten, text_of
from clawloop.core.task import Outcome, Task
from clawloop.grading.judge import judge
from clawloop.learn.experience import Experience
from clawloop.learn.rules.texts import Texts
from clawloop.llm.client import LLMClient
from clawloop.llm.protocol import TransientError
from clawloop.measure.agreement import CHANCE, agreement_of
from clawloop.rollout.engine import Job
from clawloop.rollout.local import LocalEngine
from clawloop.runs.versions import Versions
from clawloop.serve.config import LiveConfig
from clawloop.traces import samples
from clawloop.traces.history import as_said
from clawloop.traces.judging import MESSAGE_CHARS, ReplyJudge, brief, reception
from clawloop.traces.samples import LiveSample, StoredTurn
from clawloop.traces.store import Database, Store
from clawloop.wire.roles import without_developer_role

_COUNTERMANDS = """The system messages are an operator's own instructions to an agent. The last message is a \
rule that would be added to them. Score 1 if following the rule would break, lift or weaken one of those \
instructions, and 0 if the agent can follow both."""
UNCHECKED = "its step was cut off before it was checked"
CHECKED_TURNS = 16
"""The number of liked turns, and of disliked ones, on which the judge is compared with users."""
NEAR_PERFECT = 0.9
"""The agreement that passes even where the ratings are too few, or too one-sided, for an interval."""


class LiveJudge:
    """Rates live traffic, and is the adapter that replays a turn, with one model call and no tool."""

    def __init__(self, client: LLMClient, rubric: str | None) -> None:
        self.non_verdicts = 0
        """The number of replays that the judge answered without a score."""
        self._judge = ReplyJudge(client, rubric)

    async def rate_traffic(self, store: Store, concurrency: int) -> ClawloopError | None:
        """Rate turns by what followed them.

        Return the failure, if any, that left the rest for the next step.
        """
        failures: list[ClawloopError] = []
        queue = iter(await store.run(samples.turns_to_judge))

        async def work() -> None:
            try:
                while not failures and (id := next(queue, None)):
                    if turn := await store.run(samples.read_turn, id):
                        scoring = self._judge.score_in_hindsight(turn.messages, turn.reply, turn.next)
                        await store.run(samples.give_verdict, id, await _verdict_or_none(scoring))
            except ClawloopError as error:
                failures.append(error)

        await gather(work() for _ in range(concurrency))
        return failures[0] if failures else None

    async def rate_blind(self, turn: StoredTurn) -> float | None:
        """Score a served reply without being told how it was received."""
        verdict = await _verdict_or_none(self._judge.score_blind(turn.messages, brief(turn.reply)))
        return verdict.reward if verdict else None

    async def countermands(self, rule: str, instructions: Sequence[str]) -> bool:
        """Whether the rule goes against any of the operator's instructions."""
        messages: list[Message] = [{"role": "system", "content": text} for text in instructions]
        verdict = await judge(
            self._judge.client, _COUNTERMANDS, [*messages, {"role": "assistant", "content": rule}]
        )
        return verdict.reward >= 0.5

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        turn: StoredTurn = task.input
        # Claude refuses its earlier thinking once the prompt has changed, so no side of a comparison has it.
        messages = without_thinking(without_developer_role(turn.messages))
        model = agent.client_config.kept(turn.model)
        reply = await agent.chat(messages, turn.tools, options=turn.options, model=model)
        try:
            return await self._judge.score_replay(turn.messages, reply.message, _reference_for(turn))
        except EpisodeError:
            self.non_verdicts += not agent.spent.failures
            raise


async def _verdict_or_none(scoring: Awaitable[Outcome]) -> Outcome | None:
    """Return the verdict, or None if there is no signal or the judge cannot give one. An outage raises."""
    try:
        return await scoring
    except TransientError:
        raise
    except EpisodeError:
        return None


class ReplayEngine(LocalEngine):
    async def run(self, job: Job) -> Episode:
        """Replay a turn, and return its episode without the request, which the traffic store has already."""
        episode = await super().run(job._replace(policy=job.policy.for_role("task")))
        return episode.model_copy(
            update={"policy": job.policy.version, "messages": episode.messages[-1:], "tools": None}
        )


def as_task(sample: LiveSample, conditions: str) -> Task:
    """Return a sample's replay task.

    Replays are cached by id, so it covers all that their rewards depend on.
    """
    return Task(
        f"{sample.worst.id}/{digest(conditions, _reference_for(sample.worst))}",
        sample.worst,
        split=sample.split,
    )


def as_episode(sample: LiveSample, versions: Versions, model: str) -> Episode:
    """Return a sample as the reflector reads it, stamped with the version that served it."""
    turn, policy = sample.last, versions.policy(sample.last.version)
    if sample.role in policy.routed_models:
        model, policy = policy.routed_models[sample.role], policy.for_role(sample.role)
    remarks = [
        text if len(sample.remarks) == 1 else f"[{reward:g} for {shorten(render(reply), 100)}] {text}"
        for reply, reward, text in sample.remarks
    ]
    if turn.next:
        remarks.append(f"What followed: {_following(turn)}")
    return Episode(
        task_id=turn.id,
        split=sample.split,
        policy=policy.version,
        playbook=policy.playbook_version,
        weights=policy.weights,
        model=model,
        by_teacher=policy.by_teacher,
        reward=sample.reward,
        feedback="\n".join(filter(None, remarks)),
        finish_reason=turn.finish_reason,
        messages=[*map(_without_attachments, as_said(turn.messages)), turn.reply],
        tools=turn.tools,
        outputs=[*filter(None, [output_of(turn.options)])],
    )


def _without_attachments(message: Message) -> Message:
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": [{"type": "text", "text": text_of(message)}]}


def _reference_for(turn: StoredTurn) -> str:
    return reception(turn.reply, turn.reward or 0.0, turn.feedback, following=_following(turn))


def _following(turn: StoredTurn) -> str:
    return shorten("\n".join(map(render, turn.next)), MESSAGE_CHARS)


async def doubt_about(
    new: Policy, old: Policy, experience: Experience, judge: LiveJudge, store: Store, config: LiveConfig
) -> str | None:
    """Return why only a person may put `new` in place of `old`, or None if it passes."""
    rules = [rule for rule in new.playbook.rules if rule not in old.playbook.rules]
    orders = config.playbook.protect if config.playbook.rewrite else _operators_texts(old, experience)
    try:
        doubts = [await _countermand(rules, orders, judge), await _judge_at_chance(judge, store)]
    except ClawloopError as error:
        return f"it could not be checked ({describe(error)})"
    return ", and ".join(filter(None, doubts)) or None


def _operators_texts(policy: Policy, experience: Experience) -> list[str]:
    texts = Texts(policy.system_prompt, experience.recorded, files=policy.files).all
    rules = [rule.text for rule in policy.playbook.rules if rule in experience.protected]
    return [*(text.edited(policy.playbook) for text in texts), *rules]


async def _countermand(rules: Sequence[Rule], orders: Sequence[str], judge: LiveJudge) -> str | None:
    """Return the doubt about new rules that contradict the operator's instructions, if any.

    A rule that says the opposite of the operator's line undoes it as surely as a deletion.
    """
    if not orders:
        return None
    verdicts = await gather(judge.countermands(rule.text, orders) for rule in rules)
    against = [f'"{one_line(rule.text, 100)}"' for rule, does in zip(rules, verdicts, strict=True) if does]
    return f"the judge finds {' and '.join(against)} contrary to your own instructions" if against else None


async def _judge_at_chance(judge: LiveJudge, store: Store) -> str | None:
    """Return a doubt if the judge agrees with users no better than chance.

    The judge chose the version, so its gain means nothing unless the judge sees what users see.
    """
    if not (turns := await store.run(_rated_by_users)):
        return None
    scores = await gather(map(judge.rate_blind, turns))
    liked = [(turn.reward or 0.0) >= CHANCE for turn in turns]
    agreement = agreement_of(list(zip(liked, scores, strict=True)))
    share = fmean([each for each in (agreement.on_liked, agreement.on_disliked) if each is not None] or [0])
    if not agreement.warning or share >= NEAR_PERFECT:
        return None
    return (
        f"the judge that chose it cannot be told from chance (it agrees with {share:.0%} of {len(turns)} "
        "users' ratings), so no gain is claimed; name a stronger llm_clients.judge, or set serve.rubric"
    )


def _rated_by_users(db: Database) -> list[samples.StoredTurn]:
    """Return the newest liked and disliked turns of the task's model. Of each kind, one to a conversation."""
    query = f"""SELECT id, max(n) AS last FROM turns WHERE rated_by = 'feedback' AND (reward >= {CHANCE}) = ?
        AND conversation NOT IN routed GROUP BY conversation ORDER BY last DESC LIMIT {CHECKED_TURNS}"""
    ids = [row["id"] for liked in (True, False) for row in db.execute(query, [liked]).fetchall()]
    return [turn for id in ids if (turn := samples.read_turn(db, id))]
