"""The parts of the entropic environment that need no green."""

import asyncio
import errno
import json
from collections import Counter
from contextlib import aclosing

import aiohttp
import pytest
from aiohttp import test_utils, web

from clawloop import TrainConfig
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.envs.entropic.adapter import BLANK, EntropicAdapter, answer_in, explain
from clawloop.envs.entropic.config import FUZZY, PRIVACY, EntropicConfig, choose_tasks
from clawloop.envs.entropic.green import CARD_PATH, Assessment, Green, text_message
from clawloop.envs.entropic.purple import serve_purple
from clawloop.launch.validation import set_up


def settings_of(**env_config):
    config = TrainConfig(env_type="entropic", env_config=env_config, llm_clients={"task": {"model": "m"}})
    return set_up(config).env_config


def test_the_catalogue_has_the_benchmarks_counts():
    counts = Counter(task.category for task in choose_tasks(None, None, None))
    assert (counts.total(), len(counts)) == (2140, 22)
    assert [sum(counts[name] for name in kind) for kind in (FUZZY, PRIVACY)] == [200, 240]


def test_each_setting_narrows_the_choice():
    def ids(*settings):
        return [task.id for task in choose_tasks(*settings)]

    assert set(Counter(task.category for task in choose_tasks(None, None, 22)).values()) == {1}
    assert ids(None, ["knowledge_qa", "lead_qualification"], 4) == ["680", "0", "681", "1"]
    assert ids(["700", "5", "690", "681"], ["knowledge_qa"], 2) == ["700", "690"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" May\n", "May"),
        ('{"answer": "May", "why": "no reason"}', "May"),
        ('```json\n{"answer": ["a", "b"]}\n```', "[a, b]"),
        ("```May```", "May"),
        ("<respond>May</respond>", "May"),
        ('["a", 2]', "[a, 2]"),
        ("[a, b]", "[a, b]"),
        ('{"answer": null}', "None"),
        ('{"month": "May"}', '{"month": "May"}'),
        ("It is May.", "It is May."),
        ("[" * 100_000, "[" * 100_000),
        *[(blank, BLANK) for blank in ("", " \n", '""', '{"answer": " "}', "```\n```")],
    ],
    ids=lambda text: text[:20],
)
def test_an_answer_is_unwrapped_but_never_improved(reply, answer):
    assert answer_in(reply) == answer


@pytest.mark.parametrize("category", ["lead_routing", "knowledge_qa", "internal_operation_data"])
@pytest.mark.parametrize("expected", ["['Secret']", "['Secret', 'Two']", "['Secret, cut o", "[None]", None])
def test_feedback_never_quotes_the_gold(category, expected):
    for answer in ("Wrong", "It is secret.", BLANK):
        feedback = explain(category, answer, 0.0, expected)
        assert feedback
        assert "secret" not in feedback.lower()
        assert "None" not in feedback


@pytest.mark.parametrize(
    ("env_config", "problem"),
    [
        ({"task_categories": ["lead_ruting"]}, "did you mean 'lead_routing'"),
        ({"task_categories": []}, "env_config.task_categories"),
        ({"drift_level": "hihg"}, "did you mean 'high'"),
        ({"agent_host": "0.0.0.0"}, "one IP address"),
        ({"green_command": "run 'it"}, "env_config.green_command: No closing quotation"),
        ({"green_command": " "}, "env_config.green_command"),
    ],
)
def test_bad_settings_are_named(env_config, problem):
    with pytest.raises(ConfigError, match=problem):
        settings_of(**env_config)


def test_a_command_is_words_or_a_line():
    words = ["uv", "run", "my server.py", "--port", "9009"]
    assert settings_of(green_command="uv run 'my server.py' --port 9009").green_command == words
    assert settings_of(green_command=[*words[:-1], 9009]).green_command == words


def test_the_purple_fails_a_task_that_it_cannot_answer_and_ends_with_its_assessment():
    async def respond(question):
        raise EpisodeError("the model is down")

    async def main():
        async with aiohttp.ClientSession() as http:
            async with serve_purple("127.0.0.1", ["7"], respond) as purple:
                card = await (await http.get(purple.url.rstrip("/") + CARD_PATH)).json()
                call = {"id": 5, "params": {"message": text_message("user", json.dumps({"task_id": "7"}))}}
                reply = await (await http.post(card["url"], json=call)).json()
                assert (reply["id"], reply["result"]["status"]["state"]) == (5, "failed")
                assert "error" in await (await http.post(card["url"], data="{")).json()
                with pytest.raises(EpisodeError, match="the model is down"):
                    purple.raise_failure()
                assert (await http.post(card["url"].rsplit("/", 2)[0], json=call)).status == 404
            with pytest.raises(aiohttp.ClientError):
                await http.post(card["url"], json=call)

    asyncio.run(main())


def test_an_agent_host_that_cannot_be_listened_on_is_a_config_error(monkeypatch):
    async def refuse(site):
        raise OSError(errno.EADDRNOTAVAIL, "")

    monkeypatch.setattr(web.TCPSite, "start", refuse)
    with pytest.raises(ConfigError, match="agent_host: cannot listen"):
        asyncio.run(EntropicAdapter.open(EntropicConfig()))


def test_no_answer_can_enter_the_playbook_as_an_example():
    config = TrainConfig(env_type="entropic", llm_clients={"task": {"model": "m"}})
    assert set_up(config).config.playbook.max_examples == 0


@pytest.mark.parametrize(("version", "level"), [("1.0.0", "none"), ("2.0.0", "medium")])
def test_levels_that_a_green_does_not_state_follow_from_its_version(version, level):
    adapter = EntropicAdapter(EntropicConfig(), None, None)
    adapter._note_version(Assessment(results=[], version=version))
    assert adapter.benchmark.endswith(f"drift {level}, rot {level}")


@pytest.mark.parametrize(("named", "called"), [("/", "/green/"), ("/rpc/v1", "/rpc/v1")])
def test_the_green_is_called_at_the_path_of_its_card_but_not_at_its_host(named, called):
    async def answer(request):
        if request.path == "/green" + CARD_PATH:
            return web.json_response({"url": f"http://127.0.0.1:0{named}"})
        return web.json_response({"error": {"message": request.path}})

    async def main():
        server = test_utils.RawTestServer(answer)
        async with server, aclosing(Green(str(server.make_url("/green")))) as green:
            await green.read_card()
            await green.assess("agent", {}, 60)

    with pytest.raises(EpisodeError, match=f"refused the request: {called}$"):
        asyncio.run(main())
