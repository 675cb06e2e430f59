import json
from pathlib import Path

import pytest
from aiohttp import web

from clawloop import LLMClientConfig, TrainConfig, events, train, validate_config
from clawloop.llm.prices import assumed_price_notice, usd_for
from tests.commands import read_lines
from tests.model_server import completion
from tests.world import world_config

OWN = "http://127.0.0.1:9/v1"


@pytest.mark.parametrize(
    ("settings", "usd", "is_assumed"),
    [
        ({"model": "gpt-4o-mini"}, 0.021, False),
        ({"model": "gpt-4o-mini", "input_price": 1, "output_price": 2}, 0.12, False),
        ({"model": "claude-sonnet-4-5", "provider": "anthropic"}, 0.45, False),
        ({"model": "openai/gpt-4o-mini", "provider": "openrouter"}, 0.021, False),
        ({"model": "gpt-4o-mini", "api_base": OWN}, 0.021, True),
        ({"model": "gpt-4o-mini", "api_base": "https://api.openai.com.example/v1"}, 0.021, True),
        ({"model": "gpt-oss-120b", "api_base": OWN}, None, False),
        ({"model": "deepseek-chat", "api_base": "https://llm.example/v1"}, None, False),
        ({"model": "gpt-4o-mini", "provider": "ollama"}, None, False),
        ({"model": "no-such-model"}, None, False),
        ({"model": "gpt-4o-mini", "provider": "local"}, 0, False),
    ],
)
def test_the_price_of_a_call(settings, usd, is_assumed):
    client = LLMClientConfig(**settings)
    assert usd_for(client, 100_000, 10_000) == pytest.approx(usd)
    assert bool(assumed_price_notice(client)) == is_assumed


def test_a_hosts_own_address_gives_its_price_and_a_long_prompt_its_tier():
    assert usd_for(LLMClientConfig(model="deepseek-chat", api_base="https://api.deepseek.com/v1"), 9, 9) > 0
    sonnet = LLMClientConfig(model="claude-sonnet-4-5", provider="anthropic")
    assert usd_for(sonnet, 300_000, 0) > 3 * usd_for(sonnet, 100_000, 0) * 1.5


def config_on(server, **settings):
    clients = {"task": server.client("gpt-4o-mini")}
    return TrainConfig(**world_config(llm_clients=clients, env_config={"tasks": 16}, **settings))


def cached_reply(body):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
    return web.json_response(completion("wrong") | {"usage": usage})


PER_CALL = (200 * 0.15 + 800 * 0.075 + 100 * 0.6) / 1e6


def test_max_usd_holds_at_the_list_price_with_cached_tokens(model_server):
    seen, server = [], model_server(cached_reply)
    result = train(config_on(server, n_iterations=500, budget={"max_usd": 0.02}), on_event=seen.append)
    assert result.usage.usd == pytest.approx(len(server.bodies) * PER_CALL)
    assert result.usage.usd <= 0.02
    assert sum("OpenAI's list price" in str(event) for event in seen) == 1


def test_calls_stored_without_a_price_count_after_a_resume(model_server):
    config = config_on(model_server(lambda body: "wrong"), n_iterations=1)
    first = train(config, on_event=lambda event: None)
    calls = read_lines("run/calls.jsonl")
    for call in calls:
        if "usd" in call["usage"]:
            call["usage"]["usd"] = None
    Path("run/calls.jsonl").write_text("".join(json.dumps(call) + "\n" for call in calls))
    assert train(config, resume=True, on_event=lambda event: None).usage.usd == pytest.approx(first.usage.usd)


def test_an_unknown_price_cannot_be_capped():
    with pytest.raises(ValueError, match="task has no known price"):
        validate_config(TrainConfig(**world_config(budget={"max_usd": 1})))


def planned(**clients):
    seen = []
    config = TrainConfig(env_type="math", llm_clients=clients, n_iterations=1, episodes_per_iter=2)
    train(config, dry_run=True, on_event=seen.append)
    return next(event for event in seen if isinstance(event, events.Planned))


@pytest.mark.slow
def test_a_dry_run_estimates_dollars_with_the_reflector():
    free = {"model": "m", "input_price": 0, "output_price": 0}
    dear = {"model": "m", "input_price": 0, "output_price": 1000, "max_tokens": 10}
    plan = planned(task=dear, reflector=free)
    assert float(plan.text.partition("about $")[2].partition(",")[0]) == pytest.approx(
        plan.expected_calls / 100, abs=0.05
    )
    assert "about $0.0" in planned(task=free, reflector=dear).text
    assert "calls cost" not in planned(task=dear, reflector={"model": "m", "api_base": OWN}).text
