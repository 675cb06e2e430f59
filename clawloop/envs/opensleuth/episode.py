"""Running an OpenSleuth episode. The agent's code is only text here: the server runs it."""

import ast
import re
import textwrap
from urllib.parse import quote, urlencode

from clawloop.agent.agent import Agent
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Json, Tool
from clawloop.core.task import Outcome, Task
from clawloop.envs.opensleuth.config import OpenSleuthConfig
from clawloop.envs.protocol import Built
from clawloop.envs.remote.http import BadReply, Response, field_of, number_in
from clawloop.envs.remote.loop import InvalidAction, StepLoop, function_tool, show
from clawloop.envs.remote.pool import Checks, Pool, RemoteAdapter, Server, ask_before_run
from clawloop.wire.completions import ToolCall

_REFUSALS = (400, 422)


class SleuthServer(Server):
    def checks(self, *, thorough: bool) -> Checks:
        return {"reachable": lambda: self.http.attempt("GET /health", Response.json)}

    async def functions(self, source: str, difficulty: str | None, *, need_samples: bool) -> list[Json]:
        query = urlencode({"source": source} | ({"difficulty": difficulty} if difficulty else {}))
        listed = await self.http.read(
            f"GET /tasks?{query}",
            lambda response: None if response.status == 404 else _functions_in(response, "tasks"),
            accept=[404],
        )
        if listed is not None:
            return listed
        # API v0.3 has only the built-in functions, and filters nothing.
        listed = await self.http.read("GET /functions", lambda response: _functions_in(response, "functions"))
        if need_samples and listed and not await self._has_samples(listed[0]["name"]):
            raise ConfigError(
                f"env_config.form: one_shot needs sample inputs, which {self.url} is too old to give; "
                "use multi_turn"
            )
        return [each for each in listed if source != "hub" and difficulty in (None, each.get("difficulty"))]

    async def sample_inputs(self, name: str, count: int, seed: int) -> list[str]:
        def parse(response: Response) -> list[str]:
            inputs = field_of(response.json(), "inputs", list)
            if not inputs or not all(isinstance(each, str) for each in inputs):
                raise BadReply("sent no list of inputs as text")
            return inputs[:count]

        return await self.http.read(_samples_route(name, count, seed), parse)

    async def _has_samples(self, name: str) -> bool:
        route = _samples_route(name, 1, 0)
        return await self.http.read(route, lambda response: response.status != 404, accept=[404])

    async def reset(self, name: str, seed: int, max_steps: int) -> tuple[object, Json]:
        """Open an episode, and return its id and the rest of the reply. Safe to retry."""

        def parse(response: Response) -> tuple[object, Json]:
            if (episode := (reply := response.json()).pop("episode_id", None)) in (None, ""):
                raise BadReply("sent no episode_id")
            return episode, reply

        body = {"target_name": name, "seed": seed, "max_steps": max_steps}
        return await self.http.read("POST /reset", parse, json=body)

    async def probe(self, episode: object, input_repr: str) -> Json:
        body = {"episode_id": episode, "action": {"action_type": "probe", "input_repr": input_repr}}

        def parse(response: Response) -> Json:
            if response.status in _REFUSALS:
                raise InvalidAction(
                    f"That input is no Python literal. The server said: {show(response.json())}"
                )
            return _reply_to(episode, response)

        # If a valid literal is refused, our request is wrong: that is an error, not the agent's fault.
        accept = () if _is_literal(input_repr) else _REFUSALS
        return await self.http.step("POST /step", parse, json=body, accept=accept)

    async def submit(self, episode: object, code: str) -> tuple[float, Json]:
        def parse(response: Response) -> tuple[float, Json]:
            return number_in(reply := _reply_to(episode, response), "reward"), reply

        body = {"episode_id": episode, "action": {"action_type": "submit", "code": code}}
        return await self.http.step("POST /step", parse, json=body)


def _samples_route(name: str, count: int, seed: int) -> str:
    return f"GET /tasks/{quote(name, safe='')}/sample_inputs?n={count}&seed={seed}"


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return False
    return True


def _functions_in(response: Response, key: str) -> list[Json]:
    listed = field_of(response.json(), key, list)
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in listed):
        raise BadReply(f"sent {key} without names")
    return listed


def _reply_to(episode: object, response: Response) -> Json:
    if (reply := response.json()).pop("episode_id", episode) != episode:
        raise BadReply("answered for another episode")
    return reply


MULTI_TURN = """\
Work out what a hidden Python function does. Call probe to try it on inputs of your choice, then call submit \
with code that defines the same function. A fenced block of Python also counts as your submission. \
You have {max_steps} steps, the submission included, and can submit once."""
ONE_SHOT = """\
Work out what a hidden Python function does from the probes of it. \
Reply with one fenced block of Python that defines the same function."""

_ARGUMENTS = {"probe": "input_repr", "submit": "code"}
_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+-]*)[^`]*")
_PYTHON = ("python", "python3", "py")
_DEFINITION = re.compile(r"^[ \t]*def \w", re.MULTILINE)


def _tool(name: str, description: str) -> Tool:
    argument = _ARGUMENTS[name]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return function_tool(name, description, parameters)


TOOLS = [
    _tool("probe", "Call the hidden function on one input, written as a Python literal like 3 or 'abc'."),
    _tool("submit", "Submit Python code that defines the function. This ends the episode."),
]


def fenced_code(text: str) -> str | None:
    """Return the last closed Python code block, preferring one that defines a function."""
    blocks: list[str] = []
    fence = language = ""
    lines: list[str] = []
    for line in re.split(r"\r?\n", text):
        if not fence:
            start = max(0, line.find("```"))  # a model may open the block at the end of a sentence
            if opening := _FENCE.fullmatch(line[start:].strip()):
                fence, language, lines = opening[1], opening[2].lower(), []
        elif line.rstrip().endswith(fence):
            code = textwrap.dedent("\n".join([*lines, line.rstrip().rstrip(fence[0])])).strip()
            if code and (language in _PYTHON or (not language and _DEFINITION.search(code))):
                blocks.append(code)
            fence = ""
        else:
            lines.append(line)
    return max(reversed(blocks), key=lambda code: bool(_DEFINITION.search(code)), default=None)


class SleuthLoop(StepLoop):
    """The steps of one episode. Probes go to the server; a submission ends it and is stored in `code`."""

    def __init__(self, server: SleuthServer, episode: object, max_steps: int) -> None:
        super().__init__(max_steps, TOOLS)
        self.code: str | None = None
        self._server = server
        self._episode = episode

    async def step(self, call: ToolCall | str) -> str:
        name, text = _read_action(call)
        if name == "submit":
            self.code, self.done = text, True
            return ""
        if not self.steps_left:
            raise InvalidAction("The last step is for the submission.")
        answer = show(await self._server.probe(self._episode, text))
        return f"{answer}\nOne step is left: submit now." if self.steps_left == 1 else answer


def _read_action(call: ToolCall | str) -> tuple[str, str]:
    if isinstance(call, str):
        if code := fenced_code(call):
            return "submit", code
        raise InvalidAction("Call probe or submit, or reply with a fenced block of Python.")
    if call.name not in _ARGUMENTS:
        raise InvalidAction("There is no such tool. Call probe or submit.")
    value = (call.arguments or {}).get(key := _ARGUMENTS[call.name])
    if call.name == "probe" and not isinstance(value, str | None):
        value = repr(value)  # models send 3 for "3"
    if not (isinstance(value, str) and value.strip()):
        raise InvalidAction(f"{call.name} takes a JSON object with the text {key}.")
    is_fenced = call.name == "submit" and value.lstrip().startswith("```")
    return call.name, (is_fenced and fenced_code(value)) or value


class SleuthRunner:
    def __init__(self, settings: OpenSleuthConfig) -> None:
        self._settings = settings
        self._samples: dict[str, str] = {}

    async def multi_turn(self, server: SleuthServer, task: Task, agent: Agent) -> Outcome:
        max_steps = self._settings.max_steps
        episode, opening = await server.reset(task.id, self._settings.seed, max_steps)
        loop = SleuthLoop(server, episode, max_steps)
        await loop.run(agent, MULTI_TURN.format(max_steps=max_steps), f"{task.input}\n\n{show(opening)}")
        if loop.code is None:
            return Outcome(0.0, f"Nothing was submitted. {loop.ending}", loop.metrics)
        return await self._score(server, episode, loop.code, loop.metrics)

    async def one_shot(self, server: SleuthServer, task: Task, agent: Agent) -> Outcome:
        if task.id not in self._samples:
            self._samples[task.id] = await self._probe_samples(server, task.id)
        question = f"{task.input}\n\n{self._samples[task.id]}"
        reply = await agent.chat(
            [{"role": "system", "content": ONE_SHOT}, {"role": "user", "content": question}]
        )
        code = fenced_code(reply.content)
        metrics = {"steps": 1, "invalid_moves": int(code is None)}
        if code is None:
            return Outcome(0.0, "Nothing was submitted: the reply has no closed block of Python.", metrics)
        episode, _ = await server.reset(task.id, self._settings.seed, max_steps=2)
        return await self._score(server, episode, code, metrics)

    async def _probe_samples(self, server: SleuthServer, name: str) -> str:
        inputs = await server.sample_inputs(name, self._settings.num_samples, self._settings.seed)
        episode, _ = await server.reset(name, self._settings.seed, len(inputs) + 1)
        return "\n".join(
            [f"probe({show(each)}): {show(await server.probe(episode, each))}" for each in inputs]
        )

    async def _score(self, server: SleuthServer, episode: object, code: str, metrics: Json) -> Outcome:
        reward, reply = await server.submit(episode, code)
        feedback = f"The server answered the submission: {show(reply)}"
        return Outcome(self._settings.scaled(reward), feedback, metrics | {"server_reward": reward})


def _as_task(function: Json) -> Task:
    lines = [
        f"{key}: {show(function[key])}" for key in ("name", "signature", "description") if function.get(key)
    ]
    metadata = {key: function.get(key) for key in ("source", "difficulty", "edge_case_count")}
    category = str(metadata["difficulty"] or "unrated")
    return Task(function["name"], "\n".join(lines), metadata=metadata, category=category)


async def connect(settings: OpenSleuthConfig) -> Built:
    servers = [SleuthServer(url, settings) for url in settings.urls]
    pool = Pool(servers, settings.episodes_per_server, settings.max_outage)
    is_one_shot = settings.form == "one_shot"
    functions = await ask_before_run(
        pool, lambda server: server.functions(settings.source, settings.difficulty, need_samples=is_one_shot)
    )
    runner = SleuthRunner(settings)
    run = runner.one_shot if is_one_shot else runner.multi_turn
    # A reset goes by name, so a name that two sources share is one task.
    return RemoteAdapter(pool, run), {each["name"]: _as_task(each) for each in functions}.values()
