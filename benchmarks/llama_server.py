"""A SmolLM2 model from the hub, served on loopback by llama.cpp's `llama-server`, in 8 bits."""

import json
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.commands import free_port

SLOTS = 16


def write_gguf(name: str, file: Path) -> None:
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))
    config, tokenizer = (
        json.loads((folder / f"{part}.json").read_bytes()) for part in ("config", "tokenizer")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for key, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(key.split(".")[-2]):  # llama.cpp's RoPE turns neighbours, not halves
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        array, target = tensor.float().numpy(), names.get_name(key, try_suffixes=[".weight"])
        if array.ndim == 1:
            writer.add_tensor(target, array)
        else:
            writer.add_tensor(target, gguf.quantize(array, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(name: str, folder: Path) -> Iterator[str]:
    """Its base URL. The converted model stays in `folder`."""
    file, port = folder / f"{name.rpartition('/')[2]}.gguf", free_port()
    if not file.exists():
        write_gguf(name, file)
    command = f"llama-server --host 127.0.0.1 --port {port} --offline --parallel {SLOTS} --kv-unified"
    command += " --ctx-size 8192 --cache-ram 0 --threads 2"
    with subprocess.Popen(
        [*command.split(), "--model", file], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    raise SystemExit(f"`{command} --model {file}` failed")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _is_up(port: int) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False
