# A prompt with a wrong line: refunds now go to the returns team. The run mends that line.
env_type: dataset
env_config: {path: tickets.csv, grader: label}
system_prompt: |-
  Route each ticket to billing, returns or technical.
  Refunds always go to billing.
  Answer with the team alone.
playbook:
  protect: [Answer with the team alone.]   # a program reads the answer
  max_examples: 0
llm_clients:
  task: {model: "${clawloop.model:default}"}
budget: {max_calls: 400}
