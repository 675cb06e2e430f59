# The demo: a small local model learns a playbook for sums. It needs no key.
# `clawloop run` with no config runs this file.
env_type: math
env_config:
  difficulty: sums  # generated problems; for GSM8K or MATH, replace this line with `path: train.jsonl`
  num_tasks: 240
system_prompt: You are a careful maths assistant. Answer the question.
llm_clients:
  task:
    provider: local  # runs here on torch: pip install "clawloop[local]"
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0
    max_tokens: 20
  reflector:  # proposes rules; a stronger model here writes better ones
    provider: local
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0.7
    max_tokens: 120
n_iterations: 3
episodes_per_iter: 12
splits: {val: 48, test: 100}
playbook:
  max_edits: 2
  trace_tokens: 400
