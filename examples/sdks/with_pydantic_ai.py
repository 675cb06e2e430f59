from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import clawloop

PROMPT = "Name the ticket's team in one word: billing, returns or technical.\nRefunds always go to billing."
agent = Agent(instructions=PROMPT)


async def route(row, llm):
    model = OpenAIChatModel(llm.model, provider=OpenAIProvider(base_url=llm.base_url, api_key=llm.api_key))
    return (await agent.run(row["ticket"], model=model)).output.lower()


clawloop.optimize(route, "tickets.csv", lambda row, output: row["team"] in output, budget={"max_calls": 500})
