"""What the page on one run says."""

from typing import Any, NamedTuple

from clawloop.report.charts import Axis, Chart, Series
from clawloop.report.survey import Survey
from clawloop.report.transcripts import Side, changes_between
from clawloop.runs.result import Gain


class Headline(NamedTuple):
    tone: str
    """A class of the style sheet."""
    text: str


def tone_of(gain: Gain) -> str:
    return "good" if gain.low > 0 else "bad" if gain.high < 0 else "unsure"


def headline(run: Survey) -> Headline:
    if run.result is None:
        return Headline("plain", "This run has not finished")
    if (gain := run.result.gain) is None:
        return Headline("plain", "No gain was measured")
    if not run.changed:
        return Headline("plain", "No change passed the gate")
    texts = {
        "good": "The agent got better",
        "bad": "The agent got worse: keep the baseline",
        "unsure": "The gain is not distinguishable from zero",
    }
    return Headline(tone := tone_of(gain), texts[tone])


def gain_axis(gains: list[Gain]) -> Axis:
    """With some room on both sides of zero, so that it reads as a line to be cleared."""
    ends = [end for gain in gains for end in (gain.low, gain.high)]
    room = max(map(abs, ends), default=0) / 10
    return Axis.over([*ends, -room, room])


def learning_curve(run: Survey) -> Chart:
    scores = [(0, run.baseline), (run.steps[-1].step, run.final)]
    return Chart.of(
        [
            Series(
                "train", "s0", [(s.step, s.train_reward) for s in run.steps if s.train_reward is not None]
            ),
            Series(
                "val", "s1", [(s.step, s.val_reward) for s in run.steps if s.val_reward is not None], False
            ),
            Series(
                f"baseline and final, on {run.split}",
                "ends",
                [(step, score.reward) for step, score in scores if score and score.reward is not None],
                False,
            ),
        ]
    )


def cost_curve(run: Survey) -> Chart:
    return Chart.of([Series("calls so far", "s0", [(s.step, s.calls) for s in run.steps])], whole=True)


def page_on(run: Survey) -> dict[str, Any]:
    gain = run.result.gain if run.result and run.changed else None
    rewards = [score.reward for score in (run.baseline, run.final) if score and score.reward is not None]
    return {
        "run": run,
        "headline": headline(run),
        "gain": gain,
        "gain_axis": gain and gain_axis([gain]),
        "score_axis": Axis.over([1.0, *rewards]),
        "learning": run.steps and learning_curve(run),
        "cost": run.steps and cost_curve(run),
        "changes": gain and changes_between(run.tasks, Side(run.path, run.before), Side(run.path, run.after)),
    }
