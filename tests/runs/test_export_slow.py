"""Exports, read back by the libraries that they are for."""

from pathlib import Path

import pytest
import skills_ref
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from clawloop.core.errors import RunFailed
from clawloop.llm.local.lora import Lora, applied
from tests.report.runs import small_run
from tests.runs.test_export import export, give_adapter, names_in
from tests.tiny_models import build_tiny_model


def run_with_adapter(architecture, dtype=torch.float32):
    base = build_tiny_model("base", architecture)
    AutoModelForCausalLM.from_pretrained(base, dtype=dtype).save_pretrained(base)
    network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    lora = Lora.fresh(network, rank=4, alpha=12, seed=0)
    dice = torch.Generator().manual_seed(0)
    for factors in lora.factors.values():
        factors.up.normal_(0, 0.02, generator=dice)
    small_run()
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["llm_clients"]["task"]["model"] = base
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    give_adapter(
        "run", lambda to: [(to / name).write_bytes(data) for name, data in lora.files(network).items()]
    )
    return network, lora


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("llama", torch.bfloat16), ("qwen2", torch.float32), ("gpt2", torch.float32)]
)
@torch.no_grad()
def test_exported_models_give_the_runs_outputs(architecture, dtype):
    network, lora = run_with_adapter(architecture, dtype)
    for form in ("peft", "merged"):
        assert export("run", "--format", form).stdout == f"run-{form}\n"
    chat = [{"role": "user", "content": "Which queue is this for?"}]
    ids, own_ids = (
        AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_tensors="pt")["input_ids"]
        for folder in ("base", "run-merged")
    )
    assert ids.equal(own_ids)
    with applied(lora, network):
        expected = network(ids).logits
    assert (expected - network(ids).logits).abs().max() > 0.05
    for model in (
        AutoModelForCausalLM.from_pretrained("run-merged"),
        PeftModel.from_pretrained(network, "run-peft"),
    ):
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)


def test_a_base_that_has_changed_is_refused_and_leaves_nothing():
    run_with_adapter("llama")
    build_tiny_model("base", "llama", hidden_size=16)
    with pytest.raises(RunFailed, match="not a plain LoRA for base"):
        export("run", "--format", "merged")
    assert names_in(".") == ["base", "run"]


@pytest.mark.parametrize("options", [[], ["--description", 'Routes: "tickets" --- #1\n[é]']])
def test_the_reference_validator_accepts_a_skill(options):
    small_run(system_prompt="---\nname: other\n---\n" + "Be brief. " * 200)
    export("run", "--format", "skill", "-o", "skills/route-tickets", *options)
    assert skills_ref.validate(Path("skills/route-tickets")) == []
    assert skills_ref.read_properties(Path("skills/route-tickets")).name == "route-tickets"
