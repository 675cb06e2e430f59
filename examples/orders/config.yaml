# A tool whose description misleads the model. The environment is orders.py, beside this file.
env_type: orders:build
system_prompt: You answer questions about orders. Look each one up.
playbook: {max_examples: 0}
llm_clients:
  task: {model: "${clawloop.model:default}"}
budget: {max_calls: 400}
