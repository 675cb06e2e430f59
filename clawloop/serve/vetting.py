"""Checks on a version that a step has learned. One that fails them gets no traffic until it is approved."""

from collections.abc import Sequence
from statistics import fmean

from clawloop.agent.playbook import Rule
from clawloop.agent.policy import Policy
from clawloop.agent.rewriting import rewrite
from clawloop.core.concurrency import gather
from clawloop.core.errors import ClawloopError, describe
from clawloop.core.messages import one_line
from clawloop.learn.agreement import CHANCE, agreement_of
from clawloop.learn.experience import Experience
from clawloop.learn.rules.texts import Texts
from clawloop.serve.config import LiveConfig
from clawloop.serve.judging import LiveJudge
from clawloop.traces import samples
from clawloop.traces.store import Database, Store

UNCHECKED = "its step was cut off before it was checked"
CHECKED_TURNS = 16
"""Of those that users liked, and as many of the others."""
NEAR_PERFECT = 0.9
"""An agreement that passes also where the ratings are too few, or too one-sided, for an interval."""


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
    texts = Texts(policy.system_prompt, experience.recorded).all
    rules = [rule.text for rule in policy.playbook.rules if rule in experience.protected]
    return [*(rewrite(text.versions[0], text.replacements_in(policy.playbook)) for text in texts), *rules]


async def _countermand(rules: Sequence[Rule], orders: Sequence[str], judge: LiveJudge) -> str | None:
    """A rule that says the opposite of the operator's line undoes it as surely as a deletion."""
    if not orders:
        return None
    verdicts = await gather(judge.countermands(rule.text, orders) for rule in rules)
    against = [f'"{one_line(rule.text, 100)}"' for rule, does in zip(rules, verdicts, strict=True) if does]
    return f"the judge finds {' and '.join(against)} contrary to your own instructions" if against else None


async def _judge_at_chance(judge: LiveJudge, store: Store) -> str | None:
    """The judge chose the version, so its gain means nothing unless the judge sees what users see."""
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
