# A playbook and LoRA weights, in turns. It needs no key and no GPU.
# docs/figures.md gives the measured gain, and what it consists of.
mode: full
env_type: math
env_config:
  difficulty: sums
  num_tasks: 400
llm_clients:
  task:
    provider: local  # pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 20
  reflector:  # the same model on its base weights; a stronger one writes better rules
    provider: local
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    temperature: 0.7
    max_tokens: 60
n_iterations: 16
episodes_per_iter: 32
splits: {val: 64, test: 100}
playbook:
  max_edits: 1
  max_examples: 1
  trace_tokens: 300
weights:
  val_every: 8
gate:
  max_episodes: 192
