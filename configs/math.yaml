# A small local model learns a playbook for sums. It needs no key.
# `clawloop run` with no config runs this file.
env_type: math
env_config:
  difficulty: sums  # generated problems; for GSM8K or MATH, give `path: train.jsonl` instead
  num_tasks: 160
system_prompt: You are a helpful assistant.
llm_clients:
  task:
    provider: local  # runs here on torch: pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0
    max_tokens: 20  # a reply that is cut off before its final answer scores 0
  reflector:  # proposes rules; a stronger model here writes better ones
    provider: local
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0.7
    max_tokens: 100
n_iterations: 3
episodes_per_iter: 12
splits: {val: 0.25, test: 0.5}
playbook:
  max_edits: 2
  trace_tokens: 300  # a small reflector loses its way in a long prompt
