# The demo: a small local model learns to fill in a room booking from a request. It needs no key.
# Copying the nearest row's answer cannot do that. The 200 requests are made up, from 20 patterns.
env_type: dataset
env_config:
  path: requests.csv
  input_key: request
  answer_key: [room, day, time, host]
  grader: fields  # credit for each right field
system_prompt: >-
  Fill in the room booking. Reply with one line of JSON, with those of the fields room, day, time and host
  that the request gives.
llm_clients:
  task:
    provider: local  # runs here on torch: pip install ".[local]"
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0
    max_tokens: 48
splits: {val: 12, test: 40}
playbook:
  nearest_examples: 2
# No practice: a model this small writes no useful rules. To learn rules too, add a stronger model as
# llm_clients.reflector, and put `budget: {max_calls: 300}` in place of this line.
n_iterations: 0
