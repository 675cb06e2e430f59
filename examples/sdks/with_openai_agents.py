from agents import Agent, AsyncOpenAI, OpenAIResponsesModel, RunConfig, Runner

import clawloop

PROMPT = "Name the ticket's team in one word: billing, returns or technical.\nRefunds always go to billing."


async def route(row, llm):
    model = OpenAIResponsesModel(llm.model, AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key))
    agent = Agent(name="Router", instructions=PROMPT, model=model)
    result = await Runner.run(agent, row["ticket"], run_config=RunConfig(tracing_disabled=True))
    return result.final_output.lower()


clawloop.optimize(route, "tickets.csv", lambda row, output: row["team"] in output, budget={"max_calls": 500})
