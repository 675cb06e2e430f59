"""The screen: candidates race on the tasks that the agent fails, since any gain must come from there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from clawloop.agent.policy import Policy
from clawloop.core.task import Task
from clawloop.learn.gate.looks import FEWEST_WINS, GLANCE_KEEP_Z, Looks
from clawloop.learn.gate.pairs import Arena
from clawloop.learn.gate.verdict import Verdict
from clawloop.rollout.engine import Job

CLEAR_HARM = 4
FEWEST_OWN_WINS = 2


@dataclass
class Shortlist:
    """Candidates, by position. One that is named nowhere is undecided, and is to be screened again."""

    dropped: dict[int, Verdict] = field(default_factory=dict)
    team: dict[int, list[Task]] = field(default_factory=dict)
    """Those to try now, the best first, each with the tasks that it alone won."""
    seen: int = 0
    """How many of val's tasks those wins are out of."""


@dataclass(frozen=True)
class Showing:
    """How one candidate did."""

    episodes: int
    ahead: set[str]
    """The tasks on which it did better, perhaps by luck."""
    won: list[Task]
    losses: int
    balance: float
    """The reward that it won, less what it lost."""

    def own_wins(self, team: Iterable["Showing"]) -> list[Task]:
        shared = {task_id for other in team if other is not self for task_id in other.ahead}
        return [task for task in self.won if task.id not in shared]


async def screen(arena: Arena, candidates: Sequence[Policy]) -> Shortlist:
    """Stops once some are worth a trial: if they are kept, the rest meet fewer and more telling failures."""
    looks, shortlist, racing = arena.looks, Shortlist(), dict(enumerate(candidates))
    for seen in looks.screen:
        failed = await arena.failures(seen)
        # Near the end of the budget, it is better to prove one than to screen many.
        while len(racing) > 1 and not arena.runner.affords(_jobs(racing, failed), and_then=looks.panel):
            racing.popitem()
        showings = await _race(arena, racing, failed)
        for position, showing in list(showings.items()):
            if verdict := _drop(showing, seen, looks):
                shortlist.dropped[position] = verdict
                del racing[position], showings[position]
        if not racing:
            break
        team = _pick_team(showings)
        is_large = sum(map(len, team.values())) >= GLANCE_KEEP_Z**2
        is_ready = len(team) > 1 or _is_promising(showings[next(iter(team))], looks)
        # A small gain needs a long trial, so it waits for any others that could share one.
        if seen == looks.panel or is_large or (is_ready and len(team) == len(racing)):
            shortlist.team, shortlist.seen = team, seen
            break
    return shortlist


def _pick_team(showings: Mapping[int, Showing]) -> dict[int, list[Task]]:
    """The best, and those that mend something else. Wins that are shared mean a twin, or an easy task."""
    best, *rest = sorted(showings, key=lambda position: -showings[position].balance)
    team = {best: showings[best]}
    for position in rest:
        members = [*team.values(), showings[position]]
        if all(len(each.own_wins(members)) >= FEWEST_OWN_WINS + each.losses for each in members):
            team[position] = showings[position]
    return {position: each.own_wins(team.values()) for position, each in team.items()}


def _is_promising(showing: Showing, looks: Looks) -> bool:
    return len(showing.won) >= FEWEST_WINS or (showing.balance > 0 and not looks.panel_is_most_of_val)


def _drop(showing: Showing, seen: int, looks: Looks) -> Verdict | None:
    episodes, wins, losses = showing.episodes, len(showing.won), showing.losses
    if losses >= CLEAR_HARM and losses > 2 * wins and showing.balance < 0:
        return Verdict(finding="worse", episodes=episodes, wins=wins, losses=losses)
    won_nothing_in_half = not wins and 2 * seen > looks.panel and looks.panel_is_most_of_val
    most_still_fail = episodes - len(showing.ahead) >= max(FEWEST_WINS, 2 * wins + 1)
    if (seen == looks.panel or won_nothing_in_half) and most_still_fail and not _is_promising(showing, looks):
        return Verdict(finding="no gain", episodes=episodes, wins=wins, losses=losses)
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
            won=[pair.job.task for pair in stand if pair.difference > 0],
            losses=sum(pair.difference < 0 for pair in stand),
            balance=sum(pair.difference for pair in stand),
        )

    return {position: showing(policy) for position, policy in racing.items()}
