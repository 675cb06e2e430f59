"""A stand-in for an OpenSleuth server. It scores code by its text, and runs none."""

import ast
import secrets

from aiohttp import web

from tests.envs.remote.stand_in import StandIn


def solution(name, factor):
    return f"def {name}(x):\n    return x * {factor}"


class Sleuth(StandIn):
    """The function `f<n>` multiplies by n + 2."""

    def __init__(self, count=3, *, old=False, names=None):
        self.factors = {name: n + 2 for n, name in enumerate(names or [f"f{n}" for n in range(count)])}
        self.old = old
        self.resets, self.actions, self.queries = [], [], []
        super().__init__()

    def forget(self):
        self.episodes = {}

    def routes(self):
        return [
            web.get("/health", self.health),
            web.get("/functions" if self.old else "/tasks", self.tasks),
            web.get("/tasks/{name}/sample_inputs", self.sample_inputs),
            web.post("/reset", self.reset),
            web.post("/step", self.step),
        ]

    async def health(self, request):
        return web.json_response({"ok": True})

    async def tasks(self, request):
        self.queries.append(dict(request.query))
        listed = [
            {"name": name, "signature": f"{name}(x: int) -> int", "difficulty": ("easy", "hard")[factor % 2]}
            for name, factor in self.factors.items()
        ]
        listed = [each for each in listed if request.query.get("difficulty") in (None, each["difficulty"])]
        return web.json_response({request.path[1:]: listed})

    async def sample_inputs(self, request):
        if request.match_info["name"] not in self.factors:
            raise web.HTTPNotFound
        return web.json_response({"inputs": [str(n + 1) for n in range(int(request.query["n"]))]})

    async def reset(self, request):
        self.resets.append(body := await request.json())
        self.episodes[episode := secrets.token_hex(4)] = body["target_name"]
        return web.json_response({"episode_id": episode, "hint": "linear"})

    async def step(self, request):
        body = await request.json()
        if (name := self.episodes.get(body["episode_id"])) is None:
            return web.json_response({"detail": "unknown episode"}, status=404)
        self.actions.append(action := body["action"])
        if action["action_type"] == "probe":
            try:
                value = ast.literal_eval(action["input_repr"])
            except (SyntaxError, ValueError):
                return web.json_response({"detail": "not a literal"}, status=400)
            return web.json_response({"gave": value * self.factors[name], "reward": 0.1})
        return web.json_response({"reward": self.score(name, action["code"])})

    def score(self, name, code):
        return float(code == solution(name, self.factors[name]))
