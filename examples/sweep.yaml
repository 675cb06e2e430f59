# A search over the playbook's settings, on two environments with two seeds.
#   clawloop sweep examples/sweep.yaml --dry-run
env_type: math
env_config: {difficulty: word_problems, num_tasks: 200}
llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY
n_iterations: 3
budget: {max_calls: 102000}   # for the whole sweep: 1,500 for each of its 64 runs, and the winner's 4

sweep:
  space:
    playbook.max_examples: [0, 1, 3]                        # choices
    llm_clients.task.temperature: {low: 0, high: 1}         # a range; a grid would need a step
    playbook.max_tokens: {low: 100, high: 3000, log: true}  # a log range
  sampler: tpe      # or grid, random
  max_trials: 16
  seeds: [0, 1]
  prune: true
  environments:     # each names the keys that differ from the config above
    word_problems: {}
    tickets:
      env_type: dataset
      env_config: {path: ../configs/dataset.csv}
      system_prompt: You route support tickets to one of the queues billing, shipping, account and product.
