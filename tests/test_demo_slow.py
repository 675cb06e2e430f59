import json

from tests.commands import clawloop


def test_a_real_model_gets_measurably_better():
    """The packaged preset, cut down to one iteration on few tasks."""
    short = ["n_iterations=1", "splits={val: 12, test: 16}", "llm_clients.reflector.max_tokens=16"]
    done = clawloop("run", *short, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["dry_run"], result["episodes"]["errors"]) == (False, 0)
    assert result["gain"]["low"] > 0
