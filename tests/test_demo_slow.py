import json

from tests.commands import REPO, clawloop


def test_a_real_model_gets_measurably_better():
    """`make demo`, cut down to few test tasks."""
    short = ["splits.test=10", "splits.val=1", "llm_clients.task.max_tokens=32"]
    done = clawloop("run", REPO / "examples/office/config.yaml", *short, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["dry_run"], result["episodes"]["errors"]) == (False, 0)
    assert result["gain"]["low"] > 0
    assert result["no_model"]["lead"]["low"] > 0
