# Weights for a tool task of two turns. The environment is stockroom.py, beside this file.
mode: weight
env_type: stockroom:build
llm_clients:
  task:
    provider: local  # pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 24
n_iterations: 6
episodes_per_iter: 32
splits: {val: 32, test: 64}
weights:
  val_every: 6
