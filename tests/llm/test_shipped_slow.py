"""The shipped configs, with a hosted model that reasons at length and refuses what such models refuse."""

import pytest

from clawloop import train
from clawloop.config.check import check
from clawloop.config.draft import read_draft
from clawloop.config.llm import LLMClientConfig
from clawloop.launch.validation import load_config
from tests.commands import REPO, read_lines
from tests.llm.billing import Provider

SHIPPED = sorted(
    str(path.relative_to(REPO)) for name in ("configs", "examples") for path in (REPO / name).rglob("*.yaml")
)
SELF_CONTAINED = [
    *(f"configs/{name}.yaml" for name in ("dataset", "traces", "command")),
    *(f"examples/{name}/config.yaml" for name in ("expenses", "orders", "refunds", "helpdesk")),
]
ANY_ROLE = '{"score": 0.5, "reason": "Half right.", "edits": [{"op": "add", "text": "Be exact."}]}'


@pytest.mark.parametrize("path", SHIPPED)
def test_no_hosted_model_is_given_a_limit_or_a_temperature(path):
    draft = read_draft(REPO / path, ())
    clients = [check(LLMClientConfig, each, draft) for each in draft.data["llm_clients"].values()]
    assert all(each.provider == "local" or each.max_tokens is each.temperature is None for each in clients)


@pytest.mark.parametrize("path", SELF_CONTAINED)
def test_it_runs_with_no_reply_cut_and_no_error(model_server, monkeypatch, path):
    provider = Provider(6000, lambda body: ANY_ROLE, refuses=("stop", "temperature", "top_p", "max_tokens"))
    monkeypatch.setenv("OPENAI_BASE_URL", model_server(provider).url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    # This judge gives every reply the same score, so a check against users' ratings would stop the run.
    unchecked = ["env_config.judge_checks=0"] if path == "configs/traces.yaml" else []
    config = load_config(REPO / path, ["output_dir=run", "n_iterations=1", "episodes_per_iter=4", *unchecked])
    result = train(config, on_event=lambda event: None)
    assert (result.status, result.obstacle, result.episodes.errors) == ("completed", None, 0)
    assert {episode["finish_reason"] for episode in read_lines("run/episodes.jsonl")} == {"stop"}
