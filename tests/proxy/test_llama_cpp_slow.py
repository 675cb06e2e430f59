"""A real server that speaks all three APIs, with a real model: SmolLM2-135M-Instruct on llama.cpp.

micromamba create -p .tools/llama -c conda-forge "llama.cpp=*=cpu*" && pip install gguf
CLAWLOOP_TEST_LLAMA_SERVER=$PWD/.tools/llama/bin/llama-server pytest --slow tests/proxy/test_llama_cpp_slow.py
"""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.proxy.stand_ins import APIS
from tests.serve.live import Client, LiveServer, turns, until, user

if not (PROGRAM := os.environ.get("CLAWLOOP_TEST_LLAMA_SERVER")):
    pytest.skip("set CLAWLOOP_TEST_LLAMA_SERVER to llama.cpp's llama-server", allow_module_level=True)

SYSTEM, RULE, QUESTION = "You are helpful.", "Answer in one sentence.", "What is the capital of France?"


def write_gguf(path):
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def fetch(name):
        return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))

    config, tokenizer, chat = (
        json.loads(fetch(f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(fetch("model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows, not halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        values = tensor.float() if tensor.ndim == 1 else tensor.half()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    write_gguf(model := tmp_path_factory.mktemp("llama") / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [PROGRAM, "-m", model, "--host", "127.0.0.1", "--port", str(port), "--offline", "--temp", "0"]
    command += ["--ctx-size", "512", "--threads", "1", "--parallel", "1", "--embeddings", "--pooling", "mean"]
    client = Client(f"http://127.0.0.1:{port}")

    def is_ready():
        assert process.poll() is None
        with suppress(ConnectionError):
            return client.call("/health").status == 200

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_ready)
            yield client
        finally:
            process.kill()
            model.unlink()


@pytest.mark.parametrize("api", APIS)
def test_every_client_gets_the_models_own_reply_whatever_the_server_is_asked_in(llama, api):
    import anthropic
    import openai

    with_rule = {"role": "system", "content": f"{SYSTEM}\n\nFollow these rules:\n- {RULE}"}
    direct = llama.chat(with_rule, QUESTION, max_tokens=24).json
    expected, tokens = direct["choices"][0]["message"]["content"], direct["usage"]["prompt_tokens"]
    assert "Paris" in expected

    Path("rules.txt").write_text(RULE)
    task = {"model": "m", "api_base": f"{llama.address}/v1", "api": api}
    config = {"llm_clients": {"task": task, "judge": task}, "playbook": {"start_from": "rules.txt"}}
    server = LiveServer(config | {"output_dir": "live", "serve": {"port": 0}})
    try:
        claude = anthropic.Anthropic(base_url=server.address, api_key=server.key, max_retries=0).messages
        gpt = openai.OpenAI(base_url=f"{server.address}/v1", api_key=server.key, max_retries=0)
        chat = {
            "model": "m",
            "max_tokens": 24,
            "messages": [{"role": "system", "content": SYSTEM}, user(QUESTION)],
        }
        message = {"model": "m", "max_tokens": 24, "system": SYSTEM, "messages": [user(QUESTION)]}
        response = {"model": "m", "max_output_tokens": 24, "instructions": SYSTEM, "input": QUESTION}

        replies = [(r := gpt.chat.completions.create(**chat)).choices[0].message.content]
        assert r.usage.prompt_tokens == tokens
        with gpt.chat.completions.stream(**chat) as stream:
            replies.append(stream.get_final_completion().choices[0].message.content)
        replies.append((whole := claude.create(**message)).content[0].text)
        with claude.stream(**message) as stream:
            replies.append((streamed := stream.get_final_message()).content[0].text)
        replies.append((first := gpt.responses.create(**response)).output_text)
        *_, last = gpt.responses.create(**response, stream=True)
        assert [*replies, last.response.output_text] == [expected] * 6
        assert [server.rate(r.id, 1).status for r in (whole, streamed, first, last.response)] == [200] * 4

        if api == "messages":
            assert (
                claude.count_tokens(model="m", system=SYSTEM, messages=[user(QUESTION)]).input_tokens
                == tokens
            )
        if api != "responses":  # llama.cpp stores no responses, so its own route refuses this
            again = gpt.responses.create(
                **response | {"input": "And of Italy?"}, previous_response_id=first.id
            )
            assert "Rome" in again.output_text
        assert len(gpt.embeddings.create(model="m", input="Hi").data[0].embedding) == 576
        with pytest.raises(anthropic.BadRequestError, match="context"):
            claude.create(**message | {"messages": [user("word " * 600)]})
    finally:
        server.stop()
    assert sum(bool(turn["reply"]) for turn in turns()) == 6 + (api != "responses")
