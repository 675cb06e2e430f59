"""A judge that is not shown to beat chance gives no gain."""

import json
from pathlib import Path

import pytest

from benchmarks.simulated_traces import conversations
from clawloop import train
from clawloop.cli.output import summarise_run
from tests.envs.test_traces import config_for, sent_to, shop


def assert_no_gain_is_claimed(result):
    stored = json.loads(Path("run/result.json").read_text())
    assert stored["gain"] is result.gain is None
    assert "no gain is claimed" in stored["judge_agreement"]["warning"]
    assert "none is claimed" in summarise_run(result)
    assert "No gain" in Path("run/report.html").read_text()


def test_a_judge_at_chance_is_not_learned_from_and_can_be_replaced(model_server):
    server = model_server(lambda body: shop(body, is_blind_judge_right=body["model"] == "stronger"))
    config = config_for(conversations(80, thumbs_down=0.5), server)
    result = train(config)
    assert (result.status, result.episodes.total) == ("failed", 0)
    assert "near chance" in result.message
    assert server.bodies == sent_to(server, "judge")
    assert_no_gain_is_claimed(result)

    config.llm_clients["judge"].model = "stronger"
    assert train(config, resume=True).gain is not None


@pytest.mark.slow
def test_a_judge_that_cannot_be_checked_teaches_but_gives_no_gain(model_server):
    result = train(config_for(conversations(24, thumbs_down=1), model_server(shop), n_iterations=1))
    assert result.status == "completed"
    assert result.final.reward > result.baseline.reward
    assert_no_gain_is_claimed(result)
