# A playbook for an agent that you already have. It is agent.py, beside this file.
llm_clients:
  task: {model: "${clawloop.model:default}"}   # where its requests go; reads OPENAI_API_KEY. It also reflects.
  judge: ${llm_clients.task}
output_dir: runs/texts
budget: {max_calls: 1000}      # caps learning, and never the agent's own requests
serve: {port: 30000}
