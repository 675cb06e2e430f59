"""A stand-in for your agent. It names git branches, and does not know the team's convention yet."""

import json
import os
import sys
import urllib.request

messages = [
    {"role": "system", "content": "Reply with a git branch name for the ticket, and nothing else."},
    {"role": "user", "content": sys.stdin.read()},
]
request = urllib.request.Request(
    f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
    json.dumps({"model": "any", "messages": messages}).encode(),
    {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
)
with urllib.request.urlopen(request) as response:
    print(json.load(response)["choices"][0]["message"]["content"])
