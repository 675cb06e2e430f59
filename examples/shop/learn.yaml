# A playbook from rated logs. customers.py, beside this file, writes traces.jsonl.
env_type: traces
env_config: {path: traces.jsonl}
llm_clients:
  task: {model: "${clawloop.model:default}", api_base: "http://127.0.0.1:8040/v1"}   # model.py; it also reflects
  judge: ${llm_clients.task}
playbook: {max_examples: 0}   # rules only: no customer's conversation is shown to another
budget: {max_calls: 5000}
output_dir: runs/shop
