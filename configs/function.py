"""An agent and its metric. The agent may use any SDK, so long as its client comes from `llm`."""

from openai import OpenAI

PROMPT = "Name the team that should get this ticket: billing, returns or technical. Answer with one word."


def route(row, llm):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": row["ticket"]}]
    with OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        return client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content


def is_right(row, output):
    return row["team"] in (output or "").lower()
