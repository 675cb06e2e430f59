"""Simulated customers of a furniture shop. Each asks its support agent one question, and gives a thumb.

python customers.py 2000 --log traces.jsonl    # ask the model, and write a log
python customers.py 1000 --feedback            # ask `clawloop serve`, and send it the thumbs
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from openai import OpenAI

# The agent's prompt. Its line on returns is out of date, and it knows nothing of assembly or recycling.
PROMPT = """You answer the customers of a furniture shop.
Delivery takes 3 working days.
The warranty lasts 5 years.
You can cancel until we ship.
An invoice comes by email.
Returns are not possible."""


class Topic(NamedTuple):
    percent: int
    question: str
    must_say: str
    complaint: str


TOPICS = [
    Topic(24, "How long is delivery of my {}?", "3 working days", "Delivery takes 3 working days."),
    Topic(18, "Does my {} have a warranty?", "5 years", "The warranty lasts 5 years."),
    Topic(15, "Can I cancel my {}?", "until we ship", "You can cancel until we ship."),
    Topic(15, "Where is the invoice for my {}?", "email", "An invoice comes by email."),
    Topic(14, "Do you take returns, like my {}?", "30 days", "Returns are free for 30 days."),
    Topic(9, "Do you offer assembly for my {}?", "25 euros", "Assembly costs 25 euros."),
    Topic(5, "Will you recycle the box of my {}?", "pickup", "We recycle boxes after a free pickup."),
]
ITEMS = ["lamp", "desk", "sofa", "mirror", "rug", "shelf", "chair", "wardrobe", "bench", "cot"]
WRONG_THUMBS = 0.05
"""The share of customers whose thumb says the opposite of what they got."""


def visit(client: OpenAI, dice: random.Random) -> dict:
    """One rated conversation. Half of those who got a wrong reply say what is right."""
    (topic,) = dice.choices(TOPICS, [topic.percent for topic in TOPICS])
    question = topic.question.format(f"{dice.choice(ITEMS)} from order {dice.randrange(10**6)}")
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    reply = client.chat.completions.create(model="gpt-6-luna", messages=messages)
    text = reply.choices[0].message.content or ""
    is_right = topic.must_say in text
    is_liked = is_right != (dice.random() < WRONG_THUMBS)
    has_comment = not (is_right or is_liked) and dice.random() < 0.5
    return {
        "id": reply.id,
        "messages": [*messages, {"role": "assistant", "content": text}],
        "rating": "up" if is_liked else "down",
        "comment": f"Your site says: {topic.complaint}" if has_comment else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, help="how many customers come")
    parser.add_argument("--log", type=Path, help="write their conversations to this file")
    parser.add_argument("--feedback", action="store_true", help="send their thumbs to clawloop serve")
    parser.add_argument("--seed", default="", help="another seed brings other customers")
    args = parser.parse_args()
    client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY

    def customer(number: int) -> dict:
        row = visit(client, random.Random(f"{args.seed} {args.feedback} {number}"))
        if args.feedback:
            feedback = {"id": row["id"], "reward": int(row["rating"] == "up"), "text": row["comment"]}
            client.post("/feedback", body=feedback, cast_to=object)
        return row

    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(customer, range(args.count)))
    if args.log:
        args.log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{len(rows):,} customers, {sum(row['rating'] == 'down' for row in rows):,} thumbs down")


if __name__ == "__main__":
    main()
