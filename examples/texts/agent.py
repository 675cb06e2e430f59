"""An ordinary agent on the openai SDK: it writes a text message for each order event on stdin."""

import sys

from openai import OpenAI

OPT_OUT = "Reply STOP to opt out."


def fault_in(text):
    """Why the SMS gateway would refuse a message. The model is never told these rules."""
    if not text.endswith(OPT_OUT):
        return f"A message must end with: {OPT_OUT}"
    if len(text) > 160:
        return "A message may have 160 characters."
    return None


client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
for event in sys.stdin:
    reply = client.chat.completions.create(
        model="gpt-6-luna",
        messages=[
            {"role": "system", "content": "Write the text message that tells our customer of this event."},
            {"role": "user", "content": event.strip()},
        ],
    )
    text = (reply.choices[0].message.content or "").strip()
    fault = fault_in(text)
    print("refused:" if fault else "sent:", text)

    # The one line that is there for clawloop: how this reply went, and why.
    client.post("/feedback", body={"id": reply.id, "reward": 0 if fault else 1, "text": fault}, cast_to=dict)
