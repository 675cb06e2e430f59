# The demo: a small local model learns which of an office's ten teams takes a request. It needs no key.
# The 200 requests are made up, and model-labelled.
env_type: dataset
env_config:
  path: requests.csv
  input_key: request
  answer_key: team
  grader: label  # finds the team anywhere in the reply, so brevity alone earns nothing
  stratify_by: team
system_prompt: >-
  Which team should take this request: facilities, finance, hardware, identity, network, payroll, people,
  purchasing, security or travel? Answer briefly, with the team's name alone.
llm_clients:
  task:
    provider: local  # runs here on torch: pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0
    max_tokens: 12
splits: {val: 10, test: 60}
playbook:
  nearest_examples: 4
# No practice: a model this small writes no useful rules. To learn rules too, add a stronger model as
# llm_clients.reflector, and put `budget: {max_calls: 300}` in place of this line.
n_iterations: 0
