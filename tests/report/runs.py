"""A run small enough to work out by hand, and a reader of pages.

Of 12 test tasks, the baseline solves t0 to t2. With RULE the agent solves t1 to t10, and t11 always errors.
"""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

from clawloop import Needs, Outcome, Task, compare, register_env
from clawloop.report.page import write_report
from tests.world import train_in

RULE = "Read the label."
USELESS = "Be cheerful."
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmM"
    "IQAAAABJRU5ErkJggg=="
)


def small_run(folder="run", *, noise="", images=(), trials=1, rules=(USELESS, RULE), tests=12, **settings):
    """`noise` goes into every text that a user, a task or a model controls."""

    class Desk:
        benchmark = f"desk 2.1{noise}"

        def do_nothing(self, tasks):
            return [0.125] * len(tasks)

        async def run_episode(self, task, agent):
            if task.answer == "t11":
                raise TimeoutError(f"no reply in 30 s{noise}")
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
            content = [{"type": "text", "text": task.input}, *parts] if images else task.input
            reply = await agent.chat([{"role": "user", "content": content}])
            solved = reply.content.startswith("right")
            return Outcome(float(solved), f"{'Good' if solved else 'Wrong'}.{noise}")

    @register_env("desk", needs=lambda _: Needs(trials=trials))
    def build(config, clients):
        sizes = {"test": ("t", tests), "val": ("v", 8), "train": ("p", 4)}
        return Desk(), [
            Task(
                name + noise,
                f"Ask {name}.{noise}",
                name,
                split=split,
                category=("even", "odd")[n % 2] + noise,
            )
            for split, (letter, size) in sizes.items()
            for n in range(size)
            for name in [f"{letter}{n}"]
        ]

    def respond(body):
        if body["model"] == "reflector":
            return json.dumps({"edits": [{"op": "add", "text": rule + noise} for rule in rules]})
        name = re.search(r"Ask (\w+)", str(body["messages"][-1]))[1]
        solved = name != "t0" if RULE in str(body["messages"][0]) else name in ("t0", "t1", "t2")
        return f"{'right' if solved else 'wrong'} on {name}{noise}"

    defaults = {"n_iterations": 1, "episodes_per_iter": 8, "playbook": {"max_examples": 0}}
    return train_in(respond, **defaults | settings, env_type="desk", output_dir=folder)


class Page(HTMLParser):
    """`page["errors"]` is the text of the section with that id."""

    def __init__(self, file):
        super().__init__()
        self.tags, self._texts, self._section = [], {}, None
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._section = dict(attributes)["id"] if tag == "section" else self._section

    def handle_data(self, data):
        self._texts.setdefault(self._section, []).append(data)

    def __contains__(self, section):
        return section in self._texts

    def __getitem__(self, section):
        return " ".join(" ".join(self._texts[section]).split())


def page_on(folder):
    write_report(Path(folder), Path("page.html"))
    return Page("page.html")


def page_on_pair(a, b):
    compare(a, b, page="page.html")
    return Page("page.html")


def rewrite(file, change):
    """Replace the records of a journal by `change(records)`."""
    records = [json.loads(line) for line in Path(file).read_text().splitlines()]
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in change(records)))
