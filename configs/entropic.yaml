# CRM questions, scored by the assessor (the "green" agent) of Entropic CRMArena.
# Needs a checkout of github.com/rkstu/entropic-crmarenapro, and OPENAI_API_KEY for the model below.
env_type: entropic
env_config:
  green_url: http://127.0.0.1:9009  # a green that you started
  # Or have one started and stopped for each run, on a free port:
  # green_command: "uv run src/server.py --host 127.0.0.1 --port {port}"
  # green_dir: ../entropic-crmarenapro
  num_tasks: 400  # of 2,140, with each category's share
  # task_categories: [knowledge_qa, lead_qualification]
  # task_ids: [0, 1, 100]
  drift_level: medium  # none, low, medium or high; version 2 of the green always uses medium
  rot_level: medium
llm_clients:
  task: {model: "${clawloop.model:default}"}
n_iterations: 5
episodes_per_iter: 32
budget:
  max_calls: 5000
