"""The router's rows of the summary, and its block of the report."""

from pathlib import Path

from clawloop.agent.policy import Policy
from clawloop.learn.learner import Block, Summary
from clawloop.runs.result import CurvePoint, Result, Routing


def summary_of(result: Result) -> Summary:
    if not (routing := result.routing):
        return Summary()
    rows = {"Router": _share(routing), "": _verdict(routing)}
    return Summary(scores=rows, changes_agent=bool(routing.teacher_share))


def block_of(result: Result | None, policy: Policy) -> Block:
    source = "the router" if policy.router else None
    if not (result and (routing := result.routing)):
        return Block(source=source)
    data = {
        "share": _share(routing),
        "verdict": _verdict(routing),
        "series": [
            ("router", "s0", _placed(*routing.curve), True),
            ("random split", "plain", _placed(routing.curve[0], routing.curve[-1]), True),
            ("chosen on val", "ends", _placed(routing), False),
        ],
        "x_axis": "% of tasks sent to the teacher" if routing.usd is None else "dollars for 1,000 tasks",
    }
    return Block("Router", Path(__file__).with_name("report.html"), data, source=source)


def _share(routing: Routing) -> str:
    alone = f"the task's model alone scores {routing.student_reward:.3f}"
    return f"sends {routing.teacher_share:.0%} of the test tasks to the teacher; {alone}"


def _verdict(routing: Routing) -> str:
    lead = routing.lead_over_random
    interval = f"95% interval {lead.low:+z.3f} to {lead.high:+z.3f}"
    outcome = "it beats a random split" if lead.low > 0 else "no router was found to beat a random split"
    return f"{outcome}: {lead.mean:+z.3f} in reward, as a mean over all shares ({interval})"


def _placed(*points: CurvePoint) -> list[tuple[float, float]]:
    """Return each point's cost and reward. Without prices, the teacher's share stands for the cost."""
    return [(100 * p.teacher_share if p.usd is None else 1000 * p.usd, p.reward) for p in points]
