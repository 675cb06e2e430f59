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
_GEMMA3 = {
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ARCHITECTURES = {
    "llama": _SHAPE | {"tie_word_embeddings": True},
    "qwen2": _SHAPE | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": _SHAPE,
    "mistral": _SHAPE | {"sliding_window": 12},
    "smollm3": _SHAPE | {"no_rope_layers": [0, 1]},
    "gemma3_text": _SHAPE | _GEMMA3,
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
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = build_tokenizer(chat_template)
    settings = _text_defaults(tokenizer) | ARCHITECTURES[architecture] | settings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    _randomised(model, seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _text_defaults(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def _randomised(model, seed):
    """The stock biases and norms are constants, and the stock weights too small to reveal a wrong mask."""
    import torch

    dice = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.2, generator=dice)
    return model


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


def _vision_template(image):
    parts = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    return CHAT_TEMPLATE.replace("{{ message.content }}", parts)


_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_WIDE = _QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
VISION_TOWERS = {
    "idefics3": _TOWER,
    "qwen2_vl": _QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": _QWEN_WIDE | {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": _QWEN_WIDE | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    "gemma3": _TOWER,
}


def build_tiny_vision_model(folder, architecture="idefics3", **text_settings):
    """Like `build_tiny_model`, for a model that reads images."""
    import transformers as hf

    from clawloop.llm.local.model import images_only

    tokenizer, text = build_tokenizer(), _SHAPE | text_settings
    if architecture == "idefics3":
        image, names = "<image>", {"image_token": "<image>", "fake_token": "<fake_token_around_image>"}
        pixels = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        settings, options = {"scale_factor": 2, "pad_token_id": 0}, {"image_seq_len": 4}
        text |= {"model_type": "llama"}
    elif architecture == "gemma3":
        image, names = "<boi>", {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        pixels = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        settings, options = {"mm_tokens_per_image": 4}, {"image_seq_length": 4}
        text |= _GEMMA3
    else:
        names = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
        names |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
        image, settings, options = "<|vision_start|><|image_pad|><|vision_end|>", {}, {}
        pixels = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens=names,
        **tokenizer.special_tokens_map,
    )
    kind = images_only(hf.PROCESSOR_MAPPING[hf.CONFIG_MAPPING[architecture]])
    processor = kind(pixels, tokenizer, chat_template=_vision_template(image), **options)
    settings |= {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = hf.AutoConfig.for_model(
        architecture,
        text_config=_text_defaults(tokenizer) | text,
        vision_config=dict(VISION_TOWERS[architecture]),
        **settings,
    )
    _randomised(hf.AutoModelForImageTextToText.from_config(config), 0).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
