"""The screen: candidates race on the tasks that the agent fails, since any gain must come from there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clawloop.agent.policy import Policy
from clawloop.core.task import Task
from clawloop.learn.gate.looks import FEWEST_WINS, GLANCE_KEEP_Z, Looks
from clawloop.learn.gate.pairs import Arena
from clawloop.learn.gate.verdict import Finding, Verdict
from clawloop.rollout.engine import Job

CLEAR_HARM = 4
FEWEST_OWN_WINS = 2


@dataclass
class Shortlist:
    """Candidates, by position. One that is named nowhere is undecided, and is to be screened again."""

    dropped: dict[int, Verdict] = field(default_factory=dict)
    team: dict[int, int] = field(default_factory=dict)
    """Those to try now, the best first, each with the number of tasks that it alone won."""
    seen: int = 0
    """How many of val's tasks those wins are out of."""


@dataclass(frozen=True)
class Showing:
    """How one candidate did."""

    episodes: int
    ahead: set[str]
    """The tasks on which it did better, perhaps by luck."""
    won: set[str]
    losses: int

    def own_wins(self, others: Sequence["Showing"]) -> int:
        return len(self.won.difference(*(other.ahead for other in others if other is not self)))


async def screen(arena: Arena, looks: Looks, candidates: Sequence[Policy]) -> Shortlist:
    """Stops once any is worth a trial: if it is kept, the rest meet fewer and more telling failures."""
    shortlist, racing = Shortlist(), dict(enumerate(candidates))
    for seen in looks.screen:
        failed = await arena.failures(seen)
        # Near the end of the budget, it is better to prove one than to screen many.
        while len(racing) > 1 and not arena.runner.affords(_jobs(racing, failed), and_then=looks.panel):
            racing.popitem()
        showings = await _race(arena, racing, failed)
        for position, showing in list(showings.items()):
            if finding := _reason_to_drop(showing, seen, looks):
                shortlist.dropped[position] = Verdict(
                    finding=finding, episodes=showing.episodes, wins=len(showing.won), losses=showing.losses
                )
                del racing[position], showings[position]
        if not racing:
            break
        team = pick_team(showings)
        wins = sum(team.values())
        is_ready = len(team) > 1 or _is_promising(showings[next(iter(team))], looks)
        # A small gain needs a long trial, so it waits for any others that could share one.
        if seen == looks.panel or wins >= GLANCE_KEEP_Z**2 or (is_ready and len(team) == len(racing)):
            shortlist.team, shortlist.seen = team, seen
            break
    return shortlist


def pick_team(showings: Mapping[int, Showing]) -> dict[int, int]:
    """The best, and those that mend something else. Wins that are shared mean a twin, or an easy task."""
    ranked = sorted(showings, key=lambda position: showings[position].losses - len(showings[position].won))
    team = {ranked[0]: showings[ranked[0]]}
    for position in ranked[1:]:
        members = [*team.values(), showings[position]]
        if all(each.own_wins(members) >= FEWEST_OWN_WINS + each.losses for each in members):
            team[position] = showings[position]
    return {position: each.own_wins([*team.values()]) for position, each in team.items()}


def _is_promising(showing: Showing, looks: Looks) -> bool:
    wins = len(showing.won)
    return wins >= FEWEST_WINS or (wins > showing.losses and not looks.panel_is_most_of_val)


def _reason_to_drop(showing: Showing, seen: int, looks: Looks) -> Finding | None:
    wins, still_failed = len(showing.won), showing.episodes - len(showing.ahead)
    if showing.losses >= CLEAR_HARM and showing.losses > 2 * wins:
        return "worse"
    had_its_chance = seen == looks.panel or (
        2 * seen > looks.panel and not wins and looks.panel_is_most_of_val
    )
    if (
        had_its_chance
        and not _is_promising(showing, looks)
        and still_failed >= max(FEWEST_WINS, 2 * wins + 1)
    ):
        return "no gain"
    return None


def _jobs(racing: Mapping[int, Policy], tasks: Sequence[Task]) -> list[Job]:
    return [Job(task, policy) for policy in racing.values() for task in tasks]


async def _race(arena: Arena, racing: Mapping[int, Policy], tasks: Sequence[Task]) -> dict[int, Showing]:
    pairs = await arena.pairs(_jobs(racing, tasks))
    standing = await arena.standing(pairs)

    def showing(policy: Policy) -> Showing:
        played, stand = ([pair for pair in some if pair.job.policy is policy] for some in (pairs, standing))
        return Showing(
            episodes=len(played),
            ahead={pair.job.task.id for pair in played if pair.difference > 0},
            won={pair.job.task.id for pair in stand if pair.difference > 0},
            losses=sum(pair.difference < 0 for pair in stand),
        )

    return {position: showing(policy) for position, policy in racing.items()}
