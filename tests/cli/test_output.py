import pytest
import typer

from clawloop.cli.app import app
from clawloop.cli.output import summarise_run
from clawloop.core.episode import Usage
from clawloop.runs.result import Result
from tests.report.runs import small_run

USE = "To use it: clawloop export run --format prompt"
RESUME = "run it again with --resume"


def rows_of(**fields):
    lines = summarise_run(Result(**fields)).splitlines()[2:]
    return {line[:14].strip(): line[14:] for line in lines}


@pytest.mark.parametrize(
    ("status", "obstacle", "use", "go_on"),
    [
        ("completed", None, USE, None),
        ("budget_exhausted", None, USE, f"{RESUME} and a higher budget"),
        ("completed", "it failed", USE, f"fix what held it up, and {RESUME}"),
        ("budget_exhausted", "it failed", USE, f"fix what held it up, and {RESUME} and a higher budget"),
        ("interrupted", None, None, RESUME),
        ("failed", None, None, RESUME),
    ],
)
def test_the_summary_says_what_to_do_next(status, obstacle, use, go_on):
    small_run()
    fields = {"status": status, "obstacle": obstacle, "run_dir": "run"}
    assert rows_of(**fields).get("To go on") == go_on
    assert (summarise_run(Result(**fields)).splitlines()[-1] == USE) == bool(use)


def test_a_dry_run_costs_nothing():
    usage = Usage(calls=3, usd=0.5)
    assert rows_of(dry_run=True, usage=usage)["Cost"] == "nothing: 3 calls to mocks"
    assert rows_of(dry_run=True, usage=usage, run_dir="run")["Cost"].endswith("$0.5000")


def test_help_cuts_no_command_short(cli):
    lines = cli("--help").out.split("Commands:")[1].strip().splitlines()
    assert len(lines) == len(typer.main.get_command(app).list_commands(None))
    assert [line for line in lines if line.endswith("...")] == []
