import asyncio
import re
import threading

import pytest

from clawloop import LLMClientConfig
from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError, RunFailed, RunStopped
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.local.chat import ChatFormat, PromptSettings
from clawloop.llm.protocol import Reply, Request
from tests.tiny_models import build_tiny_model, build_tokenizer, write_random_adapter

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
SETTINGS = PromptSettings({}, 8)
BARE_TEMPLATE = (
    "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no such role') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=64)


def backend_for(model, others=(), **settings):
    return LocalBackend(LLMClientConfig(provider="local", model=model, **settings), others)


def ask(model, *requests, **settings):
    """The reply to each request, or its error."""

    async def main():
        backend = backend_for(model, **settings)
        try:
            return await asyncio.gather(*map(backend.complete, requests), return_exceptions=True)
        finally:
            await backend.close()

    return asyncio.run(main())


def test_a_reply_carries_its_tokens_and_loading_prints_nothing(model, capfd):
    capfd.readouterr()
    (reply,) = ask(model, Request(HELLO, seed=1), max_tokens=5)
    tokenizer = build_tokenizer()
    assert (
        tokenizer.decode(reply.turn.prompt_ids)
        == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert reply.content == tokenizer.decode(reply.turn.sampled_ids, skip_special_tokens=True)
    assert (reply.finish_reason, reply.output_tokens, len(reply.turn.logprobs)) == ("length", 5, 5)
    assert reply.input_tokens == len(reply.turn.prompt_ids)
    assert capfd.readouterr() == ("", "")


def test_a_bad_request_fails_alone(model, tmp_path):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    other = write_random_adapter(build_tiny_model(tmp_path / "wide", hidden_size=64), tmp_path / "other")
    long, seen, missing, foreign, good = ask(
        model,
        Request([{"role": "user", "content": "x" * 100}]),
        Request(image),
        Request(HELLO, adapter=tmp_path / "gone"),
        Request(HELLO, adapter=other),
        Request([{"role": "user", "content": [{"type": "text", "text": "half a pair: \ud83d"}]}]),
        temperature=0,
    )
    for error, kind, words in [
        (long, EpisodeError, "holds 64"),
        (seen, EpisodeError, "text only"),
        (missing, RunFailed, "cannot read the adapter"),
        (foreign, RunFailed, "the model that it was trained on"),
    ]:
        assert isinstance(error, kind)
        assert words in str(error)
    assert (good.input_tokens + good.output_tokens, good.finish_reason) == (64, "length")


def test_a_model_that_cannot_serve_ends_the_run_with_the_remedy(model, tmp_path):
    torn = build_tiny_model(tmp_path / "torn")
    (tmp_path / "torn/model.safetensors").write_bytes(b"torn")
    for name, settings, words in [
        (str(tmp_path / "nowhere"), {}, "or a folder that holds one"),
        (torn, {}, "or a folder that holds one"),
        (build_tiny_model(tmp_path / "base", chat_template=None), {}, "instruct or chat version"),
        (model, {"device": "abacus"}, "set device: cpu"),
    ]:
        for error in ask(name, Request(HELLO), Request(HELLO), **settings):
            assert isinstance(error, RunFailed)
            assert words in str(error)


def test_roles_share_a_model_but_not_its_settings_or_adapter(model, tmp_path):
    adapter = write_random_adapter(model, tmp_path / "adapter")

    async def main():
        task = backend_for(model, max_tokens=8, temperature=0)
        judge = backend_for(model, [task], max_tokens=6, temperature=0)
        assert judge.engine is task.engine is not backend_for(model, [task], dtype="bfloat16").engine
        replies = await asyncio.gather(
            task.complete(Request(HELLO, adapter=adapter)), judge.complete(Request(HELLO))
        )
        await judge.close()
        await task.close()
        return [reply.turn.sampled_ids for reply in replies]

    tuned, judged = asyncio.run(main())
    assert judged == ask(model, Request(HELLO), max_tokens=6, temperature=0)[0].turn.sampled_ids != tuned[:6]
    assert len(tuned) == 8


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_cancelling_and_closing_stop_the_work(tmp_path, architecture):
    name = build_tiny_model(tmp_path, architecture)

    async def main():
        backend = backend_for(name, max_tokens=8000, temperature=0)
        await backend.engine.run(lambda model: setattr(model.chat, "stop_ids", frozenset()))
        cancelled = asyncio.ensure_future(backend.complete(Request(HELLO)))
        await asyncio.sleep(0.05)
        assert cancelled.cancel()
        await asyncio.sleep(0.2)
        assert not await backend.engine.run(lambda model: model.sampler.busy)
        closed = asyncio.ensure_future(backend.complete(Request(HELLO)))
        await asyncio.sleep(0.05)
        await backend.close()
        for late in (closed, backend.complete(Request(HELLO))):
            with pytest.raises(RunStopped):
                await late

    asyncio.run(main())
    assert "clawloop-model" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("template", [{}, {"chat_template": BARE_TEMPLATE}])
def test_a_tool_call_goes_out_and_comes_back(template):
    tokenizer = build_tokenizer(**template)
    chat = ChatFormat(tokenizer, frozenset([tokenizer.eos_token_id]))
    history = [{"role": "developer", "content": "Be brief."}, *HELLO]
    prompt = chat.encode(history, TOOLS, SETTINGS).ids
    assert all(words in tokenizer.decode(prompt) for words in ("Looks.", "Be brief.", "Hello"))

    call = '{"name": "look", "arguments": {"at": "Zürich"}}'
    said = tokenizer.encode(f'<think>{{"name": "look"}}?</think><tool_call>{call}</tool_call><|im_end|>')
    reply = chat.decode(Turn(prompt, said, []), TOOLS)
    assert (reply.content, reply.finish_reason) == ("", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("look", {"at": "Zürich"})]

    history += [reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "a lake"}]
    assert all(
        words in tokenizer.decode(chat.encode(history, TOOLS, SETTINGS).ids) for words in (call, "a lake")
    )


def test_extra_body_reaches_the_chat_template(tmp_path):
    name = build_tiny_model(tmp_path, chat_template="{{ messages[0].content }}, {{ enable_thinking }}")
    body = {"chat_template_kwargs": {"enable_thinking": False}}
    (reply,) = ask(name, Request(HELLO), max_tokens=1, extra_body=body)
    assert build_tokenizer().decode(reply.turn.prompt_ids) == "Hello, False"


def test_a_stop_text_ends_the_sampling_and_is_left_out(model):
    (whole,) = ask(model, Request(HELLO, seed=1), max_tokens=30)
    stop = re.findall("[a-z]", whole.content)[1]
    cut, bad = ask(model, *(Request(HELLO, seed=1, options={"stop": s}) for s in (stop, [1])), max_tokens=30)
    assert (cut.content, cut.finish_reason) == (whole.content.partition(stop)[0], "stop")
    assert cut.output_tokens < whole.output_tokens
    assert "stop must be" in str(bad)


def test_a_callers_format_is_also_asked_for_in_words(tmp_path):
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"required": ["why"]}}}}
    options = [as_json, as_json, {"tool_choice": "none"}, {"tool_choice": {"function": {"name": "look"}}}]
    replies = ask(
        build_tiny_model(tmp_path), *(Request(HELLO, TOOLS, options=o) for o in options), max_tokens=1
    )
    schema, _, none, named = (build_tokenizer().decode(reply.turn.prompt_ids) for reply in replies)
    assert '{"required": ["why"]}' in schema
    assert "Looks." not in none
    assert "a call of the tool look" in named


@pytest.mark.parametrize(
    ("tokens", "settings", "limits"),
    [
        ([n * n % 1009 for n in range(3000)], {}, [512, 2048, 8192]),
        ([n % 7 for n in range(3000)], {}, [512]),
        (list(range(3000)), {"max_tokens": 100}, [100]),
    ],
)
def test_with_no_limit_a_reply_is_cut_only_if_it_loops(model, monkeypatch, tokens, settings, limits):
    asked = []

    async def generate(engine, request, sampling):
        asked.append(sampling.max_tokens)
        drawn = tokens[: sampling.max_tokens]
        reason = "stop" if drawn == tokens else "length"
        return Reply("", finish_reason=reason, output_tokens=len(drawn), turn=Turn([], drawn, []))

    monkeypatch.setattr("clawloop.llm.local.engine.InferenceEngine.generate", generate)
    ask(model, Request(HELLO), **settings)
    assert asked == limits
