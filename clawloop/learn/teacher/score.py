"""The teacher, the baseline and the final agent side by side, in reward and in cost."""

from pathlib import Path
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.learn.learner import Block, Summary
from clawloop.measure.intervals import paired_interval
from clawloop.measure.scores import Measurement
from clawloop.runs.result import Costs, EpisodeCost, Gain, Result, Score, TeacherScore


def teacher_score(
    config: AgentConfig, teacher: Measurement, baseline: Measurement, final: Measurement | None = None
) -> TeacherScore:
    """Return the teacher's score, compared with `final` on the tasks that both have a reward for."""
    costs = Costs(teacher=teacher.cost, baseline=baseline.cost, final=final and final.cost)
    score = TeacherScore(**dict(teacher.score), model=config.llm_clients["teacher"].model, costs=costs)
    both = final.rewards.keys() & teacher.rewards.keys() if final else ()
    if not (final and both):
        return score
    shared = [task for task in final.tasks if task.id in both]
    ours, theirs = final.on(shared), teacher.on(shared)
    score.difference = Gain(**paired_interval(ours.differences_from(theirs))._asdict())
    if ours.cost.usd and theirs.cost.usd:
        score.cost_share = ours.cost.usd / theirs.cost.usd
        cost = f", at {_share(score.cost_share)} its cost"
    else:
        cost = _in_tokens(config, ours, theirs)
    labelled = sum(task.is_model_labelled for task in shared)
    score.answer = _in_reward(ours, theirs, score.difference, labelled) + cost
    if 0 < labelled < len(shared):
        score.answer += (
            f"; {labelled:,} of the {len(shared):,} rows are model-labelled, and on those the score is "
            "agreement with the teacher"
        )
    return score


def summary_of(result: Result) -> Summary:
    costs = {
        name: {
            "reward": f"{score.reward:.3f}",
            "calls": f"{cost.calls:,.1f}",
            "tokens in": f"{cost.input_tokens:,.0f}",
            "tokens out": f"{cost.output_tokens:,.0f}",
            "cost of 1,000": f"${1000 * cost.usd:,.4f}" if cost.usd else "no price",
        }
        for name, score, cost in _sides(result)
    }
    return Summary(scores={"Teacher": result.teacher and result.teacher.answer}, costs=costs)


def block_of(result: Result | None, policy: Policy) -> Block:
    if not (result and result.teacher):
        return Block()
    template = Path(__file__).with_name("report.html")
    return Block("Teacher", template, _sides(result), bars={"Teacher": result.teacher.reward})


def _sides(result: Result) -> list[tuple[str, Score, EpisodeCost]]:
    """Return the teacher, the baseline and the final agent, as far as they were measured."""
    scores = {"teacher": result.teacher, "baseline": result.baseline, "final": result.final}
    costs = result.teacher.costs if result.teacher else ()
    return [(name, score, cost) for name, cost in costs if cost and (score := scores[name])]


def _in_reward(ours: Measurement, theirs: Measurement, difference: Gain, labelled: int) -> str:
    reward, target = fmean(ours.rewards.values()), fmean(theirs.rewards.values())
    if labelled < len(ours.tasks):
        interval = f"difference {difference.low:+z.2f} to {difference.high:+z.2f}"
        return f"{reward:.2f} against the teacher's {target:.2f} ({interval})"
    low, high = (min(1.0, max(0.0, target + end)) for end in (difference.low, difference.high))
    return f"{reward:.2f} agreement with the teacher ({low:.2f} to {high:.2f}), on model-labelled rows"


def _in_tokens(config: AgentConfig, ours: Measurement, theirs: Measurement) -> str:
    """Compare the tokens used. Two models' tokens differ in price, so this is never called a cost."""
    sides = {config.llm_clients["task"].model: ours, config.llm_clients["teacher"].model: theirs}
    unpriced = [model for model, side in sides.items() if not side.cost.usd]
    why = f"{unpriced[0]} has no price" if len(unpriced) == 1 else "neither model has a price"
    tokens = (
        f", with {_share(ours.cost.tokens / theirs.cost.tokens)} its tokens" if theirs.cost.tokens else ""
    )
    return f"{tokens}; cost is not compared, since {why}"


def _share(ratio: float) -> str:
    return f"{ratio:,.1f} times" if ratio >= 2 else f"{ratio:.{0 if ratio >= 0.1 else 1}%} of"
