"""Tiny chat models with random weights, built offline. Importing this module imports no torch."""

CHAT_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function | tojson }}{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
ARCHITECTURES = {
    "llama": _SHAPE | {"tie_word_embeddings": True},
    "qwen2": _SHAPE | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": _SHAPE,
    "mistral": _SHAPE | {"sliding_window": 12},
    # These two take the plain path.
    "gemma2": _SHAPE | {"sliding_window": 12, "query_pre_attn_scalar": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
}


def build_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each byte, and for a few words, so that a text has more than one spelling in tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("e", "r"), ("u", "s"), ("us", "er"), ("i", "s"), ("a", "n"), ("a", "t")]
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def build_tiny_model(folder, architecture="llama", *, seed=0, chat_template=CHAT_TEMPLATE, **settings):
    """Save a model and its tokenizer in `folder`, and return the name to give `provider: local`.

    `settings` go to the transformers config, like `max_position_embeddings=64`.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = build_tokenizer(chat_template)
    defaults = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = AutoConfig.for_model(architecture, **defaults | ARCHITECTURES[architecture] | settings)
    model = AutoModelForCausalLM.from_config(config)
    dice = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # The stock biases and norms are constants, and the stock weights too small to reveal a wrong mask.
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.2, generator=dice)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_random_adapter(model, folder, seed=0, **settings):
    """A LoRA folder for the model in `model`, made by PEFT itself, that changes its output."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    defaults["fan_in_fan_out"] = network.config.model_type == "gpt2"
    tuned = get_peft_model(network, LoraConfig(**defaults | settings))
    dice = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1, generator=dice)
    tuned.save_pretrained(folder)
    return folder


def load_reference(model, adapter=None):
    """The model as transformers and PEFT load it, with none of our code."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model)
    return (PeftModel.from_pretrained(network, adapter, is_trainable=True) if adapter else network).eval()


def reference_logprobs(network, turn, temperature=1.0):
    """Of each sampled token, from one whole forward pass."""
    import torch

    logits = network(input_ids=torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0]
    logprobs = (logits[len(turn.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[range(len(turn.sampled_ids)), turn.sampled_ids]
