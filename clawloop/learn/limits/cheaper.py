"""Cheaper forms of the parts of a policy that cost too much whole."""

from collections.abc import Iterator
from dataclasses import replace

from clawloop.agent.policy import Policy
from clawloop.agent.router import is_above, opening_of
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job

SHARES = (0.7, 0.5, 0.3, 0.15)
"""The shares of a part to try, the dearest first."""


def cheaper_forms(part: str | None, policy: Policy, experience: Experience) -> Iterator[tuple[Policy, str]]:
    """Yield the policy with less and less of that part, and the words for each. Calls no model."""
    if part == "nearest" and (nearest := policy.nearest):
        for k in dict.fromkeys(max(1, int(share * nearest.k)) for share in SHARES if nearest.k > 1):
            fewer = nearest.with_layout(nearest.layout._replace(k=k))
            yield replace(policy, nearest=fewer), f"{k} of {nearest.k} with each request"
    if part == "router" and (router := policy.router):
        stored = (experience.runner.stored(Job(task, policy.teacher)) for task in experience.val)
        scores = (router.scorer.score(opening_of(each.messages)) for each in stored if each)
        sent = sorted((score for score in scores if is_above(score, router.threshold)), reverse=True)
        for count in filter(None, dict.fromkeys(int(share * len(sent)) for share in SHARES)):
            stricter = replace(router, threshold=sent[count])
            yield replace(policy, router=stricter), f"{count / len(sent):.0%} of its requests to the teacher"
