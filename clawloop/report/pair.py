"""The page of `clawloop compare`, and the wording that it shares with the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from clawloop.core.task import Task
from clawloop.measure.comparison import Comparison, DropCheck
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.report.comparison import affecting_rewards, differing_settings
from clawloop.report.run_data import Trials
from clawloop.report.single import Headline, gain_axis
from clawloop.report.transcripts import AgentEpisodes, changes_between
from clawloop.runs.evaluation import SavedEvaluation

HEADLINES = {
    "better": Headline("good", "B is better than A"),
    "worse": Headline("bad", "B is worse than A"),
    "unclear": Headline("unsure", "No clear difference between A and B"),
}


class SideData:
    """One side's episodes on the tasks compared, without their transcripts."""

    def __init__(self, saved: SavedEvaluation, tasks: list[Task]) -> None:
        self.saved, self.tasks = saved, tasks
        self.trials: Trials = {}
        ids, episodes = {task.id for task in tasks}, {}
        for offset, episode in saved.episodes():
            if episode.task_id in ids:
                episodes[episode.task_id, episode.sample] = EpisodeSummary.of(episode)
                if episode.reward is not None:
                    self.trials.setdefault(episode.task_id, {})[episode.sample] = episode.reward, offset
        self.measurement = Measurement(tasks, list(episodes.values()))


def grading_notes(a: SideData, b: SideData) -> Iterator[str]:
    causes = affecting_rewards(differing_settings(a.saved.config, b.saved.config))
    if a.saved.manifest.graders_version != b.saved.manifest.graders_version:
        causes.append("the version of clawloop's graders")
    if causes:
        yield f"A and B differ in {', '.join(causes)}, so the same reply may earn different rewards."


def describe_check(check: DropCheck, tasks: int) -> str:
    outcome, drop = ("Passed", "no more") if check.passed else ("Failed", "more")
    text = f"{outcome}: B dropped by {drop} than {check.max_drop:g}."
    if check.conclusive:
        return text
    needed = (
        f"it would take about {check.tasks_needed:,}"
        if check.tasks_needed
        else "it is too near the limit for more tasks to help"
    )
    return (
        f"{text} But there are too few tasks to tell for sure: on {tasks:,}, the true gain may be from "
        f"{check.gain.low:+z.3f} to {check.gain.high:+z.3f}, and {needed}."
    )


def write_pair(comparison: Comparison, sides: Sequence[SideData], file: Path) -> None:
    from clawloop.report.page import write_page

    assert comparison.gain and comparison.verdict and comparison.a  # noqa: PT018
    episodes = [AgentEpisodes(side.saved.path, side.trials) for side in sides]
    context = {
        "comparison": comparison,
        "headline": HEADLINES[comparison.verdict],
        "check": comparison.check and describe_check(comparison.check, comparison.a.n),
        "axis": gain_axis([comparison.gain]),
        "settings": differing_settings(*(side.saved.config for side in sides)),
        "changes": changes_between(sides[0].tasks, *episodes),
    }
    write_page("pair.html", context, file)
