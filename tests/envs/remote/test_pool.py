import asyncio

import pytest

from clawloop import TrainConfig, train
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.launch.validation import load_config, set_up
from clawloop.llm.protocol import TransientError
from tests.commands import REPO, clawloop, read_lines, write_config
from tests.envs.remote.harness import (
    Script,
    assert_errored,
    assert_improves,
    learning_config,
    opened,
    play,
    play_all,
)
from tests.envs.remote.sleuth_server import Sleuth
from tests.envs.remote.test_opensleuth import FENCED, detective


@pytest.fixture
def pair(serve):
    return serve(Sleuth(6)), serve(Sleuth(6))


def on(servers, script=None, **settings):
    return opened("opensleuth", script or Script(FENCED), base_url=[each.url for each in servers], **settings)


async def in_turn(engine):
    return [await engine.run(job) for job in engine.jobs]


def test_a_server_holds_no_more_than_its_share(pair):
    held = []

    async def think(messages):
        await asyncio.sleep(0.01)
        held.extend(len(server.resets) - len(server.actions) for server in pair)
        return FENCED

    episodes = play_all("opensleuth", Script(think), base_url=[s.url for s in pair], episodes_per_server=1)
    assert [episode.error for episode in episodes] == [None] * 6
    assert max(held) == 1
    assert all(server.resets for server in pair)


def test_a_server_that_fails_episodes_is_rested_though_it_calls_itself_healthy(pair, monkeypatch, caplog):
    monkeypatch.setattr("clawloop.envs.remote.pool.FIRST_COOLDOWN", 300)
    pair[0].fail("/step", *[500] * 6)

    async def main():
        async with on(pair) as engine:
            return await in_turn(engine)

    assert [episode.error is None for episode in asyncio.run(main())] == [False] + [True] * 5
    assert f"rested while the others go on: {pair[0].url}" in caplog.text


def test_a_dead_server_costs_no_episode_and_comes_back_after_its_rest(pair, monkeypatch):
    monkeypatch.setattr("clawloop.envs.remote.pool.FIRST_COOLDOWN", 0.01)

    async def main():
        async with on(pair) as engine, asyncio.timeout(60):
            pair[0].stop()
            episodes = await in_turn(engine)
            pair[0].start()
            while not pair[0].actions:
                episodes.append(await engine.run(engine.jobs[0]))
            return episodes

    assert not any(episode.error for episode in asyncio.run(main()))


def test_episodes_wait_out_a_short_outage(pair):
    async def main():
        async with on(pair[:1]) as engine:
            pair[0].stop()
            asyncio.get_running_loop().call_later(0.1, pair[0].start)
            return await asyncio.gather(*map(engine.run, engine.jobs))

    assert not any(episode.error for episode in asyncio.run(main()))


def test_an_outage_that_lasts_fails_every_waiting_episode_and_names_each_server(pair):
    async def main():
        async with on(pair, max_outage=0.05, episodes_per_server=1) as engine:
            for server in pair:
                server.stop()
            return await asyncio.gather(*map(engine.run, engine.jobs), return_exceptions=True)

    for failure in asyncio.run(main()):
        assert isinstance(failure, RunFailed)
        assert all(f"{server.url} cannot be reached" in str(failure) for server in pair)


def test_a_health_check_that_hangs_is_given_up(pair, monkeypatch):
    monkeypatch.setattr("clawloop.envs.remote.pool.CHECK_SECONDS", 0.05)
    pair[0].fail("/health", "slow")
    with pytest.raises(RunFailed, match="did not finish its health check"):
        play("opensleuth", Script(FENCED), base_url=pair[0].url)


def test_https_to_a_plain_server_names_tls_as_the_cause(pair):
    with pytest.raises(RunFailed, match=r"cannot be reached \(\[SSL"):
        play("opensleuth", Script(FENCED), base_url=pair[0].url.replace("http", "https"))


def test_a_models_failure_neither_replays_the_episode_nor_rests_the_server(pair, caplog):
    def overloaded(messages):
        if messages[0]["role"] == "system":  # only the episode's request, so it is no outage
            raise TransientError("the model is overloaded")
        return "OK"

    assert_errored(play("opensleuth", Script(overloaded), base_url=[s.url for s in pair]), "overloaded")
    assert (len(pair[0].resets), pair[1].resets, caplog.text) == (1, [], "")


def setup_of(env_type, env_config, **task):
    return set_up(
        TrainConfig(env_type=env_type, env_config=env_config, llm_clients={"task": {"model": "m", **task}})
    )


@pytest.mark.parametrize(
    ("env_config", "problem"),
    [
        ({"base_url": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "base_url: .*each server once"),
        ({"base_url": []}, "base_url: must be an address"),
        ({"base_url": "127.0.0.1:1"}, "base_url: must be an address"),
        ({"reward_range": [1, 0]}, "reward_range: must be the worst"),
        ({"reset": {"seed": 1}}, "every task the same"),
    ],
)
def test_bad_settings_are_named(env_config, problem):
    with pytest.raises(ConfigError, match=problem):
        setup_of("openenv", env_config)


def test_a_limit_that_only_the_pool_keeps_rules_out_a_cluster():
    assert setup_of("waa", {"tasks_path": "."}).needs.one_process
    assert setup_of("opensleuth", {"episodes_per_server": 1}).needs.one_process
    assert not setup_of("opensleuth", {}).needs.one_process


@pytest.mark.parametrize("env_type", ["opensleuth", "waa", "openenv"])
def test_the_shipped_config_has_a_dry_run(env_type):
    config = load_config(REPO / "configs" / f"{env_type}.yaml", ["n_iterations=1"])
    assert train(config, dry_run=True, on_event=lambda event: None).status == "completed"


@pytest.mark.slow
def test_a_server_that_stays_down_ends_the_run_which_is_then_resumed(serve, model_server):
    server, deaths = serve(Sleuth(8)), []

    def dies_once(messages, knows_rule):
        if knows_rule and not deaths:
            deaths.append(server.stop())
        return detective(messages, knows_rule)

    env_config = {"base_url": server.url, "max_outage": 0.2, "max_retries": 0}
    config = learning_config(model_server, dies_once, "opensleuth", env_config)
    failed = clawloop("run", write_config(config))
    assert failed.returncode == 1
    assert f"Error: {server.url} cannot be reached" in failed.stderr
    assert "--resume" in failed.stdout
    server.start()
    assert_improves(config, "--resume")
    episodes = read_lines("run/episodes.jsonl")
    assert {episode["reward"] for episode in episodes if episode["error"]} == {None}
    assert sum(episode["split"] == "test" for episode in episodes) == 4
