"""The page of `clawloop compare`, and the wording that it shares with the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from clawloop.config.stored import flattened
from clawloop.core.task import Task
from clawloop.measure.comparison import Comparison, DropCheck
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.report.run_data import Trials
from clawloop.report.single import Headline, gain_axis
from clawloop.report.transcripts import AgentEpisodes, changes_between
from clawloop.runs.evaluation import SavedEvaluation

HEADLINES = {
    "better": Headline("good", "B is better than A"),
    "worse": Headline("bad", "B is worse than A"),
    "unclear": Headline("unsure", "No clear difference between A and B"),
}
_AFFECTS_REWARDS = ("env_", "llm_clients.judge.model", "llm_clients.user.model")
_NOT_GRADING = ("path", ".rows", ".program")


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


def differing_settings(*stored: dict[str, Any]) -> dict[str, list[object]]:
    configs = [dict(flattened(config)) for config in stored]
    rows = {key: [config.get(key) for config in configs] for config in configs for key in config}
    return {key: row for key, row in rows.items() if key != "output_dir" and row.count(row[0]) < len(row)}


def grading_notes(a: SideData, b: SideData) -> Iterator[str]:
    keys = differing_settings(a.saved.config, b.saved.config)
    causes = [key for key in keys if key.startswith(_AFFECTS_REWARDS) and not key.endswith(_NOT_GRADING)]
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
