"""What the commands print. Results go to stdout; progress and errors go to stderr."""

import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from clawloop.agent.policy import Policy
from clawloop.core.episode import Usage
from clawloop.core.errors import ConfigError
from clawloop.core.events import Listener, print_event, printable
from clawloop.core.messages import counted, one_line
from clawloop.learn.registry import all_learners
from clawloop.measure.comparison import Comparison
from clawloop.runs.directory import RunDir
from clawloop.runs.export.diff import as_diff
from clawloop.runs.export.formats import export_command
from clawloop.runs.layout import REPORT, RESULT
from clawloop.runs.result import Evaluation, Gain, Result, Score

_MAX_ROWS = 25
_MAX_CONFUSIONS = 5
_NAME_CHARS = 40

Columns = dict[str, dict[str, str]]
"""A table's cells, by column title and then row name."""


def breakdown(scores: Mapping[str, Score | None]) -> str:
    measured = {title: score for title, score in scores.items() if score}
    # Only a category's figure is a reward.
    titled = {"score" if title == "reward" else title: score for title, score in measured.items()}
    return (
        _categories(measured) + _metrics(titled) + _fields(titled) + _label_sets(titled) + _confusions(titled)
    )


def _categories(scores: dict[str, Score]) -> str:
    measured = {title: score.by_category for title, score in scores.items() if score.by_category}
    first = next(iter(measured.values()), {})
    if len(first) < 2:
        return ""
    columns = {
        "tasks": {name: f"{each.n:,}" for name, each in first.items()},
        **{
            title: {name: f"{each.reward:.3f}" for name, each in categories.items()}
            for title, categories in measured.items()
        },
        "do nothing": {name: f"{e.do_nothing:.3f}" for name, e in first.items() if e.do_nothing is not None},
    }
    return _table("Category", sorted(first, key=lambda name: -first[name].n), columns)


def _metrics(scores: dict[str, Score]) -> str:
    columns: Columns = {}
    for title, score in scores.items():
        means = score.metrics or {}
        if labels := score.labels:
            means = {
                "precision": labels.precision,
                "recall": labels.recall,
                "macro F1": labels.macro_f1,
            } | means
        columns[title] = {
            name: f"{mean:,.3f}" if abs(mean) < 1e6 else f"{mean:.3g}" for name, mean in means.items()
        }
    return _table("Metric", _row_names(columns), columns)


def _fields(scores: dict[str, Score]) -> str:
    columns = {
        title: {name: f"{field.score:.3f}" for name, field in (score.fields or {}).items()}
        for title, score in scores.items()
    }
    return _table("Field", _row_names(columns), columns)


def _label_sets(scores: dict[str, Score]) -> str:
    """Return the table of each label's F1, the last score's weakest first."""
    columns = {
        title: {
            name: f"{each.f1:.3f}"
            for name, each in sorted(score.labels.by_label.items(), key=lambda e: e[1].f1)
        }
        for title, score in scores.items()
        if score.labels and score.labels.are_sets
    }
    return _table("F1 of label", _row_names(dict(reversed(columns.items()))), columns)


def _confusions(scores: dict[str, Score]) -> str:
    """Return the table of confusions, the last score's commonest first. A pair that is gone shows 0."""
    counts = {
        "count" if title == "score" else title: {
            _pair(each.expected, each.chosen): f"{each.count:,}" for each in score.labels.confusions
        }
        for title, score in scores.items()
        if score.labels
    }
    pairs = _row_names(dict(reversed(counts.items())))
    columns = {title: dict.fromkeys(pairs, "0") | cells for title, cells in counts.items()}
    return _table("Confused (expected -> chosen)", pairs, columns, _MAX_CONFUSIONS, 2 * _NAME_CHARS + 4)


def _pair(expected: str, chosen: str | None) -> str:
    return " -> ".join(one_line(label, _NAME_CHARS) for label in (expected, chosen or "(no single label)"))


def _row_names(columns: Columns) -> list[str]:
    return list(dict.fromkeys(name for cells in columns.values() for name in cells))


def _table(
    heading: str, names: list[str], columns: Columns, limit: int = _MAX_ROWS, name_chars: int = _NAME_CHARS
) -> str:
    if not names:
        return ""
    columns = {title: cells for title, cells in columns.items() if cells}
    rows = [[heading, *columns]]
    rows += [
        [one_line(name, name_chars), *(c.get(name, "-") for c in columns.values())] for name in names[:limit]
    ]
    width = max(len(row[0]) for row in rows)
    lines = [f"  {label:<{width}}" + "".join(f"{cell:>12}" for cell in cells) for label, *cells in rows]
    if len(names) > limit:
        lines.append(f"  and {len(names) - limit:,} more, in the JSON result")
    return "\n".join(["", "", *lines])


if TYPE_CHECKING:
    from clawloop.sweep.records import SweepResult

R = TypeVar("R", Result, Evaluation, Comparison, "SweepResult")

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130
_EXIT_CODES = {"failed": EXIT_FAILED, "interrupted": EXIT_INTERRUPTED}


def print_error(message: object) -> None:
    print(printable(f"Error: {message}"), file=sys.stderr)


@contextmanager
def progress() -> Iterator[Listener]:
    """Yield a listener: a live display on a terminal, else plain lines. Users' prints go to stderr."""
    with redirect_stdout(sys.stderr):
        if sys.stderr.isatty():
            from clawloop.cli.live import LiveDisplay

            display = LiveDisplay()
            with display.progress:
                yield display.show
        else:
            yield print_event


@contextmanager
def reporting(result: R, summarise: Callable[[R], str], as_json: bool) -> Iterator[Listener]:
    """Show progress while the body fills in `result`; print the result however that ends, and exit."""
    try:
        with progress() as listener:
            yield listener
    except KeyboardInterrupt:
        result.status = "interrupted"
    if result.status == "failed":
        print_error(result.message)
    print(printable(summarise(result)), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(result.model_dump(), indent=2))  # in ASCII, so that any text survives any stdout
    raise typer.Exit(_EXIT_CODES.get(result.status, 0))


def summarise_run(result: Result) -> str:
    iterations, policy = counted(result.iterations, "iteration"), _returned_policy(result)
    is_free = result.dry_run and not result.run_dir  # a stored run with a mock may have real models too
    parts = [learner.summary(result) for learner in all_learners()]
    rows = {
        "Baseline": result.baseline and _score(result.baseline, result.split),
        "Final": result.final and _score(result.final, result.split),
        "Gain": _gain(result, any(part.changes_agent for part in parts)),
        **{name: text for part in parts for name, text in part.scores.items()},
        "Judge": result.judge_agreement,
        "Warning": not result.dry_run and result.judge_agreement and result.judge_agreement.warning,
        "Measured": _how_measured(result),
        **_context(result.baseline),
        "Grader": result.grader,
        "Hint": result.hint,
        **{name: text for part in parts for name, text in part.learned.items()},
        "Edits": f"{result.edits.tried} tried, {result.edits.kept} kept, in {iterations}",
        "Episodes": f"{result.episodes.total:,}, of which {result.episodes.errors:,} errored",
        "Skipped": result.skipped_groups
        and f"{counted(result.skipped_groups, 'group')} with no finished rollout",
        "Cost": f"nothing: {counted(result.usage.calls, 'call')} to mocks"
        if is_free
        else format_cost(result.usage),
        "Weights": result.run_dir and result.weights and f"{result.run_dir}/{result.weights}",
        "Result": result.run_dir and f"{result.run_dir}/{RESULT}",
        "Report": result.run_dir and (report := Path(result.run_dir, REPORT)).is_file() and report,
    }
    rows["To go on"] = result.run_dir and _how_to_go_on(result)
    advice = "".join(f"\n  {'Tip':<12}{text}" for text in result.advice)
    scores = breakdown({"baseline": result.baseline, "final": result.final})
    costs = {} if is_free else {title: cells for part in parts for title, cells in part.costs.items()}
    return (
        _rows(result, rows)
        + advice
        + _table("Per episode", _row_names(costs), costs)
        + _changed_texts(result, policy)
        + scores
        + _how_to_use(result, policy)
    )


def _returned_policy(result: Result) -> Policy | None:
    with suppress(ConfigError):  # a damaged run has been reported already
        return RunDir(Path(result.run_dir)).policy() if result.run_dir else None
    return None


def _how_to_use(result: Result, policy: Policy | None) -> str:
    if not (policy and result.run_dir) or result.status not in ("completed", "budget_exhausted"):
        return ""
    if policy == Policy(policy.system_prompt, files=policy.files):
        return ""
    return f"\n\nTo use it: {export_command(policy, result.run_dir)}"


def _how_to_go_on(result: Result) -> str | None:
    if result.status in ("failed", "interrupted"):
        return "run it again with --resume"
    is_spent = result.status == "budget_exhausted"
    again = "run it again with --resume" + " and a higher budget" * is_spent
    if result.obstacle:  # more budget alone would meet it again
        return f"fix what held it up, and {again}"
    return again if is_spent else None


def _changed_texts(result: Result, policy: Policy | None) -> str:
    if not (result.edits.kept and policy and policy.playbook.placed):
        return ""
    return f"\n\nChanges to your texts:\n{textwrap.indent(as_diff(policy), '  ')}"


def summarise_evaluation(evaluation: Evaluation) -> str:
    score = _score(evaluation, evaluation.split) if evaluation.n else None
    rows = {
        "Reward": score,
        "Limit": evaluation.constraints,
        **_context(evaluation),
        "Grader": evaluation.grader,
        "Hint": evaluation.hint,
        "Reused": evaluation.reused and counted(evaluation.reused, "saved episode"),
        "Cost": format_cost(evaluation.usage),
    }
    return _rows(evaluation, rows) + breakdown({"reward": evaluation})


def title_of(result: R) -> str:
    was_stopped = result.status in ("budget_exhausted", "stopped")
    title = f"Stopped: {result.message}." if was_stopped else f"{result.status.title()}."
    if isinstance(result, Result) and result.obstacle:
        title = f"Learning was held up: {result.obstacle}."
    if isinstance(result, Result):
        title += "".join(f" Like its baseline, the agent breaks the limit {e}." for e in result.broken_limits)
    if result.dry_run:
        title += " This was a dry run: the models were mocks, and the scores mean nothing."
    return title


def format_gain(gain: Gain) -> str:
    return f"{gain.mean:+z.3f} (95% interval {gain.low:+z.3f} to {gain.high:+z.3f})"


def _rows(result: R, rows: dict[str, Any]) -> str:
    return "\n".join(["", title_of(result), *_lines(rows)])


def _lines(rows: dict[str, Any]) -> Iterator[str]:
    for name, row in rows.items():
        yield from (f"  {name:<12}{text}" for text in (row if isinstance(row, list) else [row]) if text)


def _score(score: Score, split: str) -> str:
    tasks = counted(score.n, "task" if split == "all" else f"{split} task")
    errors = f" ({counted(score.errors, 'errored episode')} left out)" if score.errors else ""
    errors += f" ({score.ungraded:,} ungraded, counted as 0)" if score.ungraded else ""
    passes = [f"pass^{k} {chance:.3f}" for k, chance in (score.pass_hat_k or {}).items()]
    reliability = f"; {', '.join(passes)}" if len(passes) > 1 else ""
    if score.model_labelled == score.n > 0:
        return f"{score.reward:.3f} agreement with the teacher, on {tasks}, all model-labelled{errors}"
    labelled = f", {score.model_labelled:,} of them model-labelled" if score.model_labelled else ""
    return f"{score.reward:.3f} on {tasks}{labelled}{errors}{reliability}"


def _context(score: Score | None) -> dict[str, str | None]:
    """Return the rows that put a score in context."""
    if score is None:
        return {}
    free = None if score.do_nothing is None else f"{score.do_nothing:.3f} on the same tasks, with no attempt"
    return {"Do nothing": free, "Benchmark": score.benchmark}


def _how_measured(result: Result) -> str | None:
    if result.gain and result.partial:
        return "in part: the gain is on the tasks that the final test had run when the budget ended"
    if result.gain and result.folds:
        return f"cross-validated in {result.folds} folds: a gain of the procedure, then run on all tasks"
    return None


def _gain(result: Result, is_changed: bool) -> str | None:
    if (gain := result.gain) is None:
        if result.is_judge_doubted:
            return "none is claimed: the judge was not shown to agree with the users better than chance"
        was_skipped = result.baseline is None and result.status in ("completed", "budget_exhausted")
        return "not measured: splits.test is 0" if was_skipped and not result.partial else None
    if result.folds and gain.low == gain.high == 0:
        return "0: no fold changed the agent"
    may_differ = is_changed or result.edits.kept or result.folds
    if result.final == result.baseline and not may_differ:
        return "0, not distinguishable from zero: no change was kept, so the agent is as it was"
    verdict = "distinguishable from zero" if gain.low > 0 else "not distinguishable from zero"
    if result.gain_may_be_form:
        verdict += ", but it may come from plainer replies alone, since the baseline's ungraded ones earned 0"
    if result.gain_may_be_errors:
        verdict = "not claimed, since the final agent's errors may hide as large a loss"
    if gain.high < 0:
        verdict = "a loss, distinguishable from zero; keep the baseline"
    return f"{format_gain(gain)}: {verdict}"


def format_cost(usage: Usage) -> str:
    dollars = f", ${usage.usd:,.4f}" if usage.usd else ""
    calls, tokens = counted(usage.calls, "call"), counted(usage.input_tokens, "token")
    return f"{calls}, {tokens} in, {usage.output_tokens:,} out{dollars}"
