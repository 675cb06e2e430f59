"""The content of a single run's page."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from clawloop.learn.registry import all_learners
from clawloop.report.charts import Axis, Chart, Row, Series, matrix, most_confused
from clawloop.report.run_data import RunData
from clawloop.report.transcripts import AgentEpisodes, changes_between
from clawloop.runs.result import Gain
from clawloop.traces.store import TRAFFIC

MAX_NOTES = 8


class Headline(NamedTuple):
    tone: str
    """A class of the style sheet."""
    text: str


def tone_of(gain: Gain) -> str:
    return "good" if gain.low > 0 else "bad" if gain.high < 0 else "unsure"


def headline(run: RunData) -> Headline:
    if run.result is None:
        return Headline("plain", "This run has not finished")
    if run.result.broken_limits:
        return Headline("bad", "The agent breaks a limit, as its baseline does")
    if any(score.is_conclusive and not score.holds for score in run.result.constraints):
        return Headline("bad", f"The agent breaks a limit on {run.split}")
    if run.result.obstacle and not run.changed:
        return Headline("bad", f"Nothing was learned: {run.result.obstacle}")
    if (gain := run.result.gain) is None:
        is_withheld = run.result.judge_agreement and run.result.judge_agreement.warning
        return Headline("plain", "No gain is claimed" if is_withheld else "No gain was measured")
    if run.result.gain_may_be_errors:
        return Headline("unsure", "No gain is claimed: the final agent's errors may hide as large a loss")
    if run.result.gain_may_be_form:
        return Headline(
            "unsure", "The gain may come from plainer replies alone: the baseline's were hard to read"
        )
    if not run.changed:
        return Headline("plain", "No change was found to help")
    return gain_headline(gain)


def gain_headline(gain: Gain) -> Headline:
    texts = {
        "good": "The agent got better",
        "bad": "The agent got worse: keep the baseline",
        "unsure": "The gain is not distinguishable from zero",
    }
    return Headline(tone := tone_of(gain), texts[tone])


def gain_axis(gains: list[Gain]) -> Axis:
    """Return an axis for the gains, padded on both sides of zero so that the zero line is visible."""
    ends = [end for gain in gains for end in (gain.low, gain.high)]
    room = max(map(abs, ends), default=0) / 10
    return Axis.over([*ends, -room, room])


def learning_curve(run: RunData) -> Chart:
    steps = [each for each in run.steps if each.step > run.regraded_after_step]
    train = [(each.step, each.train_reward) for each in steps if each.train_reward is not None]
    val = [(each.step, each.val_reward) for each in steps if each.val_reward is not None]
    scores = [(0, run.baseline), (run.steps[-1].step, run.final)]
    ends = [(step, score.reward) for step, score in scores if score and score.reward is not None]
    return Chart.of(
        [
            Series("train", "s0", train),
            Series("val", "s1", val, joined=False),
            Series(f"baseline and final, on {run.split}", "ends", ends, joined=False),
        ]
    )


def cost_curve(run: RunData) -> Chart:
    total = [(run.steps[-1].step, run.usage.calls)] if run.final else []
    so_far = Series("so far", "s0", [(each.step, each.calls) for each in run.steps])
    return Chart.of([so_far, Series("at the end", "ends", total, joined=False)], whole=True)


def notes_of(run: RunData) -> list[tuple[str, int]]:
    """Return why steps proposed nothing, commonest first. A note of the val reward is on the curve."""
    notes = Counter(each.note for each in run.steps if each.note and not each.note.startswith("val reward"))
    return notes.most_common(MAX_NOTES)


def matrices_of(run: RunData) -> list[list[Row]]:
    """Return the baseline's confusion matrix, and the final agent's if it differs, over the same labels."""
    measured = (run.baseline, run.final if run.changed else None)
    scores = [score.labels for score in measured if score and score.labels and not score.labels.are_sets]
    return [matrix(each, most_confused(scores)) for each in scores]


def page_context(run: RunData) -> dict[str, Any]:
    gain = run.result.gain if run.result and run.changed else None
    parts = [learner.report(run.result, run.policy) for learner in all_learners()]
    rewards = [score.reward for score in (run.baseline, run.final) if score]
    rewards += [reward for part in parts for reward in part.bars.values()]
    sides = AgentEpisodes(run.path, run.before), AgentEpisodes(run.path, run.after)
    return {
        "run": run,
        "headline": headline(run),
        "gain": gain,
        "gain_axis": gain and gain_axis([gain]),
        "score_axis": Axis.over([1.0, *filter(None, rewards)]),
        "learning": run.steps and learning_curve(run),
        "cost": run.steps and cost_curve(run),
        "parts": parts,
        "matrices": matrices_of(run),
        "hint": run.result and run.result.hint,
        "notes": notes_of(run),
        "changes": gain and run.after and changes_between(run.tasks, *sides),
    }


def live_context(path: Path) -> dict[str, Any]:
    """Return the live gain's part of the page. Where conversations were held out, it is the headline."""
    if not (path / TRAFFIC).is_file():
        return {"live": None}
    from clawloop.measure import live_gains as gains  # it imports numpy, which other pages do without

    if (live := gains.stored(path / TRAFFIC, gains.over_holdout)) is None:
        return {"live": None}
    if live.overall.mean is None:
        return {"live": live, "headline": Headline("plain", "The live gain is not known yet")}
    gain = Gain.model_validate(live.overall._asdict())
    return {"live": live, "headline": gain_headline(gain), "live_axis": gain_axis([gain])}
