# GRPO with LoRA: a 135M model learns to answer sums. It needs no key and no GPU.
mode: weight
env_type: math
env_config:
  difficulty: sums
  num_tasks: 400
llm_clients:
  task:
    provider: local  # pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 20
n_iterations: 16
episodes_per_iter: 32  # 4 tasks, 8 episodes of each
splits: {val: 48, test: 100}
weights:
  group_size: 8
  learning_rate: 3e-4
  rank: 16
  val_every: 8
