"""The command that compares two agents."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from clawloop.cli.arguments import AsJson, Overrides
from clawloop.cli.output import format_cost, format_gain, reporting, title_of
from clawloop.core.concurrency import run_blocking
from clawloop.core.files import expand_home
from clawloop.core.messages import counted, one_line
from clawloop.launch.compare import compare_into, load_sides
from clawloop.measure.comparison import Comparison, Flip, Side
from clawloop.report.pair import HEADLINES, describe_check

commands = typer.Typer()

_FLIPS_SHOWN = 5
_INPUT_CHARS = 70


@commands.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A config, a run, or the --output of an eval.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same. The gain is B less A.")],
    overrides: Overrides = None,
    set_a: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Override A alone.")] = None,
    set_b: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Override B alone.")] = None,
    split: Annotated[
        Literal["test", "val", "train", "all"] | None,
        typer.Option(help="The tasks to run. Unset, test, or those of a saved evaluation."),
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="Exit 1 if B is worse than A by more than this.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("comparison.html"),
    as_json: AsJson = False,
) -> None:
    """Measure the difference between two agents, task by task. Two finished runs cost nothing.

    Example: clawloop compare old.yaml new.yaml --max-drop 0.05
    """
    with redirect_stdout(sys.stderr):  # loading imports the user's modules
        sides = load_sides(a, b, set_a or [], set_b or [], split, overrides or [])
    comparison, page = Comparison(), expand_home(output)
    with reporting(comparison, summarise_comparison, as_json) as emit:
        run_blocking(compare_into(comparison, sides, split, emit, max_drop=max_drop, page=page))


def summarise_comparison(comparison: Comparison) -> str:
    rows: list[tuple[str, str]] = []
    if comparison.a and comparison.b and comparison.gain and comparison.verdict:
        rows += [*_side("A", comparison.a), *_side("B", comparison.b)]
        rows.append(("Gain", f"{format_gain(comparison.gain)}. {HEADLINES[comparison.verdict].text}."))
        if comparison.check:
            rows.append(("Check", describe_check(comparison.check, comparison.a.n)))
        rows += [("Limit", str(score)) for score in comparison.constraints]
        rows += _flips("Worse in B", [flip for flip in comparison.flipped if flip.b < flip.a])
        rows += _flips("Better in B", [flip for flip in reversed(comparison.flipped) if flip.b > flip.a])
    rows += [("Note", note) for note in comparison.notes]
    rows.append(("Paid", format_cost(comparison.usage)))
    if comparison.page:
        rows.append(("Page", comparison.page))
    return "\n".join(["", title_of(comparison), *(f"  {name:<12}{text}" for name, text in rows)])


def _side(letter: str, side: Side) -> list[tuple[str, str]]:
    errors = f" ({counted(side.errors, 'errored episode')} left out)" if side.errors else ""
    latency = f"; median {side.latency.median:.2f} s, p95 {side.latency.p95:.2f} s" if side.latency else ""
    return [
        (letter, f"{side.reward:.3f} on {counted(side.n, 'task')}{errors}: {side.name}"),
        ("", format_cost(side.usage) + latency),
    ]


def _flips(title: str, flips: list[Flip]) -> list[tuple[str, str]]:
    rest = f"; the first {_FLIPS_SHOWN}:" if len(flips) > _FLIPS_SHOWN else ""
    return [(title, counted(len(flips), "task") + rest)] + [
        ("", f"{flip.a:.2f} to {flip.b:.2f}  {one_line(flip.input, _INPUT_CHARS)}")
        for flip in flips[:_FLIPS_SHOWN]
    ]
