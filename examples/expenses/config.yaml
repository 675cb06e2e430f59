# A playbook for your own CSV. These books have habits that no model could guess: a meal with a client is
# entertainment, any other on a trip is travel, and equipment from $500 up is an asset.
env_type: dataset
env_config:
  path: expenses.csv
  input_template: "{memo}, {amount} dollars"
  answer_key: account
  stratify_by: account
system_prompt: >-
  Book this expense. Reply with its account alone: assets, entertainment, meals, supplies or travel.
llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY
n_iterations: 3
budget: {max_calls: 1000}
