"""The same agent in each SDK. Each function takes the model's address, and returns `ask(session, question)`.

`hooks` are what a logger needs the application to do: `wrap` its client, or pass on its `callbacks`.
"""

import asyncio
from collections import defaultdict

from pydantic import BaseModel
from scenario import ANSWER, SYSTEM, TEMPERATURE, TOOLS

INSTRUCTIONS = SYSTEM["content"]
FORMAT = {"name": "answer", "schema": ANSWER, "strict": True}


class Answer(BaseModel):
    text: str


def find(order: int) -> str:
    """Finds it."""
    return "shipped"


def _openai(url, hooks):
    from openai import OpenAI

    return hooks.get("wrap", lambda client: client)(OpenAI(base_url=url, api_key="none"))


def chat(url, hooks):
    create, histories = _openai(url, hooks).chat.completions.create, defaultdict(lambda: [SYSTEM])
    form = {"type": "json_schema", "json_schema": FORMAT}

    def ask(session, question):
        history = histories[session]
        history.append({"role": "user", "content": question})
        own = {"tools": TOOLS} if session == "a" else {"response_format": form}
        while history[-1]["role"] != "assistant":
            reply = (
                create(model="m", messages=list(history), temperature=TEMPERATURE, **own).choices[0].message
            )
            history.append(reply.model_dump(exclude_none=True))
            history += [
                {"role": "tool", "tool_call_id": c.id, "content": "shipped"} for c in reply.tool_calls or ()
            ]

    return ask


def responses(url, hooks):
    create, histories = _openai(url, hooks).responses.create, defaultdict(list)
    tools, text = (
        [{"type": "function", **TOOLS[0]["function"]}],
        {"format": {"type": "json_schema", **FORMAT}},
    )

    def ask(session, question):
        history = histories[session]
        history.append({"role": "user", "content": question})
        own = {"temperature": TEMPERATURE} | ({"tools": tools} if session == "a" else {"text": text})
        while history[-1].get("role") != "assistant":
            [item] = create(model="m", instructions=INSTRUCTIONS, input=list(history), **own).output
            history.append(item.model_dump(exclude_none=True))
            if item.type == "function_call":
                history.append({"type": "function_call_output", "call_id": item.call_id, "output": "shipped"})

    return ask


def agents(url, hooks, model_class="OpenAIResponsesModel"):
    import agents as sdk
    from openai import AsyncOpenAI

    model = getattr(sdk, model_class)("m", AsyncOpenAI(base_url=url, api_key="none"))
    base = sdk.Agent(
        "shop", instructions=INSTRUCTIONS, model=model, model_settings=sdk.ModelSettings(TEMPERATURE)
    )
    agent, histories = (
        {"a": base.clone(tools=[sdk.function_tool(find)]), "b": base.clone(output_type=Answer)},
        {},
    )

    def ask(session, question):
        asked = [*histories.get(session, ()), {"role": "user", "content": question}]
        histories[session] = sdk.Runner.run_sync(agent[session], asked).to_input_list()

    return ask


def agents_chat(url, hooks):
    return agents(url, hooks, "OpenAIChatCompletionsModel")


def _langchain(model, hooks):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy

    own = {"a": {"tools": [find]}, "b": {"response_format": ProviderStrategy(Answer)}}
    histories = {}

    def ask(session, question):
        agent = create_agent(model, system_prompt=INSTRUCTIONS, **own[session])
        asked = {"messages": [*histories.get(session, ()), ("user", question)]}
        histories[session] = agent.invoke(asked, {"callbacks": hooks.get("callbacks", list)()})["messages"]

    return ask


def langchain(url, hooks):
    from langchain_openai import ChatOpenAI

    return _langchain(ChatOpenAI(model="m", base_url=url, api_key="none", temperature=TEMPERATURE), hooks)


def langchain_claude(url, hooks):
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model="m", base_url=url, api_key="none", temperature=TEMPERATURE, max_tokens=99)
    return _langchain(model, hooks)


def adk(url, hooks):
    from google.adk.agents import LlmAgent
    from google.adk.models import Gemini
    from google.adk.runners import InMemoryRunner
    from google.genai import types

    config, runners = types.GenerateContentConfig(temperature=TEMPERATURE), {}
    for session, own in {"a": {"tools": [find]}, "b": {"output_schema": Answer}}.items():
        model = Gemini(model="gemini-2.5-flash", base_url=url)
        agent = LlmAgent(
            name="shop", model=model, instruction=INSTRUCTIONS, generate_content_config=config, **own
        )
        runners[session] = InMemoryRunner(agent)

    loop = asyncio.new_event_loop()
    return lambda session, question: loop.run_until_complete(
        runners[session].run_debug(question, session_id=session, quiet=True)
    )


def strands(url, hooks):
    import strands as sdk
    from strands.models.openai import OpenAIModel

    params = {"temperature": TEMPERATURE, "stream": False}
    model = OpenAIModel(
        client_args={"base_url": url, "api_key": "none"}, model_id="m", params=params, stream=False
    )
    agent = {
        session: sdk.Agent(model, tools=tools, system_prompt=INSTRUCTIONS, callback_handler=None)
        for session, tools in {"a": [sdk.tool(find)], "b": []}.items()
    }
    return lambda session, question: agent[session](question)
