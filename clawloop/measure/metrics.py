"""Summaries of `Outcome.metrics` over many episodes: means, label confusions and field scores."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from clawloop.core.episode import Episode
from clawloop.core.messages import shorten
from clawloop.core.stats import grouped
from clawloop.grading.metrics import (
    CHOSEN_LABEL,
    CHOSEN_LABELS,
    EXPECTED_LABEL,
    EXPECTED_LABELS,
    FIELD_SCORES,
    PASSES_WITH,
    UNGRADED,
)
from clawloop.runs.result import Confusion, FieldScore, GraderHint, LabelScore, LabelScores

MAX_NAMES = 200
"""The metrics, and the fields, that a summary keeps: the commonest."""
MAX_NAME_CHARS = 200
MIN_OTHER_PASSES, MIN_OTHER_SHARE = 3, 0.1
MIN_UNGRADED, MIN_UNGRADED_SHARE = 2, 0.05

Metrics = Mapping[str, Any]


def summarisable(metrics: Metrics) -> dict[str, Any]:
    """Return only the metrics that the summaries read, so that no long text is kept for each episode."""
    kept: dict[str, Any] = _numbers(metrics)
    for name in (EXPECTED_LABEL, CHOSEN_LABEL, PASSES_WITH):
        kept.pop(name, None)
        if metrics.get(name) is not None:
            kept[name] = shorten(str(metrics[name]), MAX_NAME_CHARS)
    if isinstance(form := metrics.get(UNGRADED), str):
        kept[UNGRADED] = shorten(form, MAX_NAME_CHARS)
    for name in (EXPECTED_LABELS, CHOSEN_LABELS):
        if isinstance(labels := metrics.get(name), list):
            kept[name] = [shorten(str(label), MAX_NAME_CHARS) for label in labels]
    if isinstance(scores := metrics.get(FIELD_SCORES), dict):
        kept[FIELD_SCORES] = _numbers(scores)
    return kept


def metric_means(by_task: Iterable[tuple[str, Metrics]]) -> dict[str, float] | None:
    """Return the mean of each metric over the tasks that report it."""
    trials = grouped(((name, task), v) for task, metrics in by_task for name, v in _numbers(metrics).items())
    tasks = grouped((name, _mean(values)) for (name, _), values in trials.items())
    return {name: _mean(values) for name, values in _commonest(tasks)} or None


def label_scores(episodes: Iterable[Metrics]) -> LabelScores | None:
    labelled = [m for m in episodes if EXPECTED_LABEL in m or isinstance(m.get(EXPECTED_LABELS), list)]
    pairs = Counter((m[EXPECTED_LABEL], m.get(CHOSEN_LABEL)) for m in labelled if EXPECTED_LABEL in m)
    sets: list[tuple[set[Any], set[Any]]] = [({a}, {b} - {None}) for a, b in pairs.elements()]
    sets = sets or [(set(m[EXPECTED_LABELS]), set(m.get(CHOSEN_LABELS) or ())) for m in labelled]
    expected = Counter(label for wanted, _ in sets for label in wanted)
    chosen = Counter(label for _, given in sets for label in given)
    right = Counter(label for wanted, given in sets for label in wanted & given)
    if not (expected or chosen):
        return None
    by_label = {
        label: LabelScore(
            precision=right[label] / (chosen[label] or 1),
            recall=right[label] / (expected[label] or 1),
            f1=2 * right[label] / (expected[label] + chosen[label]),
            n=expected[label],
        )
        for label in sorted(expected | chosen)
    }
    confusions = [Confusion(expected=a, chosen=b, count=count) for (a, b), count in pairs.items() if a != b]
    return LabelScores(
        precision=fmean(score.precision for score in by_label.values()),
        recall=fmean(score.recall for score in by_label.values()),
        macro_f1=fmean(score.f1 for score in by_label.values()),
        by_label=by_label,
        are_sets=not pairs,
        confusions=sorted(confusions, key=lambda each: (-each.count, each.expected, each.chosen or "")),
    )


def field_scores(episodes: Iterable[Metrics]) -> dict[str, FieldScore] | None:
    tables = (table for metrics in episodes if isinstance(table := metrics.get(FIELD_SCORES), dict))
    scores = grouped(entry for table in tables for entry in table.items())
    return {
        name: FieldScore(score=_mean(values), n=len(values)) for name, values in _commonest(scores)
    } or None


def grader_hint(failures: Sequence[Metrics]) -> GraderHint | None:
    """Return the grader that would pass many of these failures, if there is one."""
    for grader, passes in Counter(m[PASSES_WITH] for m in failures if PASSES_WITH in m).most_common(1):
        if passes >= max(MIN_OTHER_PASSES, MIN_OTHER_SHARE * len(failures)):
            return GraderHint(grader=grader, passes=passes, failures=len(failures))
    return None


def plainer_reply(episodes: Sequence[Metrics]) -> str | None:
    """Return the grader's instruction for a readable reply, if many of these episodes are ungraded."""
    forms = [form for metrics in episodes if isinstance(form := metrics.get(UNGRADED), str)]
    return forms[0] if len(forms) >= max(MIN_UNGRADED, MIN_UNGRADED_SHARE * len(episodes)) else None


def describe_mistakes(episodes: Iterable[Episode], limit: int = 8) -> str:
    """Describe the commonest confusions and the weakest fields for the reflector. Empty if there are none."""
    metrics = [summarisable(episode.metrics) for episode in episodes if episode.reward is not None]
    lines = []
    if (labels := label_scores(metrics)) and labels.confusions:
        lines.append("Commonest confusions:")
        lines += [
            f"- expected {each.expected}, chose {each.chosen or 'no single label'}: "
            f"{each.count} of {labels.by_label[each.expected].n}"
            for each in labels.confusions[:limit]
        ]
    if labels and labels.are_sets and (weakest := [e for e in labels.by_label.items() if e[1].f1 < 1]):
        lines.append("Weakest labels:")
        lines += [
            f"- {name}: precision {each.precision:.2f}, recall {each.recall:.2f} of {each.n}"
            for name, each in sorted(weakest, key=lambda entry: entry[1].f1)[:limit]
        ]
    if weak := [(name, field) for name, field in (field_scores(metrics) or {}).items() if field.score < 1]:
        weak.sort(key=lambda entry: (entry[1].score - 1) * entry[1].n)
        lines.append("Weakest fields:")
        lines += [
            f"- {name}: right in {field.score * field.n:.0f} of {field.n}" for name, field in weak[:limit]
        ]
    return "\n".join(" ".join(line.split()) for line in lines)


def _numbers(metrics: Mapping[Any, Any]) -> dict[str, float]:
    """Return the finite numbers, with true as 1. NumPy's scalars count, as they do once they are stored."""
    plain = ((name, v.tolist() if getattr(v, "ndim", None) == 0 else v) for name, v in metrics.items())
    return {
        shorten(str(name), MAX_NAME_CHARS): float(value)
        for name, value in plain
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max
    }


def _mean(values: Sequence[float]) -> float:
    try:
        return fmean(values)
    except OverflowError:
        return math.fsum(value / len(values) for value in values)


def _commonest(groups: dict[str, list[float]]) -> list[tuple[str, list[float]]]:
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))[:MAX_NAMES]
