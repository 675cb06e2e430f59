"""Real client packages, unchanged but for the address, before a stand-in upstream in each API."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from tests.envs.programs import play
from tests.proxy.stand_ins import APIS, CITIES, MODELS, SCHEMA, THOUGHT
from tests.serve.live import turns, user

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}
agents = pytest.importorskip("agents")
anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
langchain_agents = pytest.importorskip("langchain.agents")
langchain_anthropic = pytest.importorskip("langchain_anthropic")
langchain_openai = pytest.importorskip("langchain_openai")

KEY = "the-servers-token"
ANSWER = "It is cold in Oslo and cold in Łódź."


def weather(city: str) -> str:
    """The weather in a city."""
    return f"cold in {city}"


def check_recorded(server, episodes, last_id):
    """Each episode is one conversation of two turns, which had the rule once, and can be rated."""
    for body in server.upstream.bodies:
        is_in_history = "previous_response_id" in body and "instructions" not in body
        assert json.dumps(body).count("Be brief.") == (0 if is_in_history else 1)
    conversations = [turn["conversation"] for turn in turns() if turn["reply"]]
    assert conversations == [n for n in range(1, episodes + 1) for _ in range(2)]
    assert server.call("/v1/feedback", {"id": last_id, "reward": 1}, {"X-Api-Key": KEY}).status == 200
    assert KEY not in str([dict(headers) for headers in server.upstream.headers])


@pytest.mark.parametrize("api", APIS)
def test_the_anthropic_sdk(proxy, api):
    server = proxy(api, token=KEY)
    client = anthropic.Anthropic(base_url=server.address, api_key=KEY, max_retries=0)
    fields = {
        "model": "m",
        "max_tokens": 99,
        "system": "Help.",
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }

    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    for create in (client.messages.create, streamed):
        history = [user(f"Weather, {create.__name__}?")]
        first = create(messages=history, **fields)
        calls = [block for block in first.content if block.type == "tool_use"]
        assert (first.stop_reason, [call.input["city"] for call in calls]) == ("tool_use", CITIES)
        assert api == "responses" or first.content[0].thinking == THOUGHT
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": weather(**c.input)} for c in calls]
        last = create(
            messages=[*history, {"role": "assistant", "content": first.content}, user(results)], **fields
        )
        assert (last.content[0].text, last.stop_reason) == (ANSWER, "end_turn")
        assert (last.usage.input_tokens, last.usage.output_tokens) == (10, 5)
        anthropic.types.Message.model_validate(last.model_dump())
    check_recorded(server, 2, last.id)
    assert [model.id for model in client.models.list()] == ["m"]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(messages=history, **fields)


@pytest.mark.parametrize("api", APIS)
def test_the_agents_sdk(proxy, api):
    server = proxy(api, token=KEY)

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.address}/v1", api_key=KEY, max_retries=0) as client:
            model = agents.OpenAIResponsesModel("m", client)
            agent = agents.Agent(
                "Helper", instructions="Help.", tools=[agents.function_tool(weather)], model=model
            )
            whole = await agents.Runner.run(agent, "Weather?")
            chained = await agents.Runner.run(agent, "And now?", auto_previous_response_id=True)
            streamed = agents.Runner.run_streamed(agent, "And later?")
            events = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
            assert (
                "".join(e.delta for e in events if e.type == "response.output_text.delta")
                == f"Looking.{ANSWER}"
            )
            return whole, chained, streamed

    results = asyncio.run(main())
    assert [(r.final_output, r.context_wrapper.usage.total_tokens) for r in results] == [(ANSWER, 30)] * 3
    check_recorded(server, 3, results[-1].last_response_id)
    if api == "messages":  # signed thinking comes back, in input and through previous_response_id alike
        for body in server.upstream.bodies[1::2]:
            assert body["messages"][1]["content"][0] == {
                "type": "thinking",
                "thinking": THOUGHT,
                "signature": "signed",
            }


def test_every_translated_event_fits_the_openai_sdks_types(proxy):
    client = openai.OpenAI(base_url=f"{proxy('chat_completions', token=KEY).address}/v1", api_key=KEY)
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    events = list(client.responses.create(model="m", input="Weather?", tools=tools, stream=True))
    for event in events:
        type(event).model_validate(event.model_dump(exclude_unset=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with client.responses.stream(model="m", input="Weather?", tools=tools) as stream:
        kinds = [item.type for item in stream.get_final_response().output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]


@pytest.mark.parametrize("api", APIS)
def test_langchain(proxy, api):
    server = proxy(api, token=KEY)
    settings = {"model": "m", "api_key": KEY, "max_retries": 0}
    models = [
        model
        for streaming in (False, True)
        for model in (
            langchain_openai.ChatOpenAI(base_url=f"{server.address}/v1", streaming=streaming, **settings),
            langchain_openai.ChatOpenAI(
                base_url=f"{server.address}/v1",
                use_previous_response_id=True,
                streaming=streaming,
                **settings,
            ),
            langchain_anthropic.ChatAnthropic(base_url=server.address, streaming=streaming, **settings),
        )
    ]
    for n, model in enumerate(models):
        agent = langchain_agents.create_agent(model, [weather], system_prompt="Help.")
        last = agent.invoke({"messages": [user(f"Weather {n}?")]})["messages"][-1]
        assert last.text == ANSWER
    check_recorded(server, len(models), turns()[-1]["id"])


PROGRAMS = {
    "anthropic": """
import anthropic
with anthropic.Anthropic().messages.stream(
    model="claude", max_tokens=99, messages=[{"role": "user", "content": input()}]
) as stream:
    print(stream.get_final_text())
""",
    "agents": """
import agents
agents.set_tracing_disabled(True)
weather = agents.function_tool(lambda city: f"cold in {city}", name_override="weather", strict_mode=False)
print(ascii(agents.Runner.run_sync(agents.Agent("Helper", tools=[weather]), input()).final_output))
""",
}


@pytest.mark.parametrize(("program", "answer"), [("anthropic", "Hello there."), ("agents", ascii(ANSWER))])
def test_a_program_finds_the_address_by_itself(model_server, program, answer):
    upstream = model_server(MODELS["chat_completions"])
    Path("program.py").write_text(PROGRAMS[program])
    row = {"instruction": "Weather?", "answer": answer}
    played = play("command", upstream.client(), row, command=[sys.executable, "program.py"])
    assert (played.reward, played.error) == (1, None)
    assert "Be brief." in upstream.bodies[-1]["messages"][0]["content"]
