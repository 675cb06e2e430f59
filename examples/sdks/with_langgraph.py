from langchain_openai import ChatOpenAI
from langgraph.graph import StateGraph

import clawloop

PROMPT = "Name the ticket's team in one word: billing, returns or technical.\nRefunds always go to billing."


def route(row, llm):
    model = ChatOpenAI(model=llm.model, base_url=llm.base_url, api_key=llm.api_key)
    graph = StateGraph(str).add_node("sort", lambda text: model.invoke([("system", PROMPT), text]).text)
    return graph.set_entry_point("sort").compile().invoke(row["ticket"]).lower()


clawloop.optimize(route, "tickets.csv", lambda row, output: row["team"] in output, budget={"max_calls": 500})
