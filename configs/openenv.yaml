# The agent plays on any OpenEnv server, whose action schema becomes its tool.
# Check the server and the model first: clawloop probe openenv.yaml
env_type: openenv
env_config:
  base_url: http://127.0.0.1:8000   # or a list of servers
  num_tasks: 100           # resets with the seeds 0 to 99
  # tasks: [{level: 1}, {level: 2}]   # in place of seeds: each task's own reset arguments
  # reset: {difficulty: hard}         # arguments for every reset
  max_steps: 20
  reward: sum              # of the steps' rewards; or last
  # reward_range: [-1, 1]  # the server's worst and best episode, if they are not 0 and 1

system_prompt: You play to win.

llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY

n_iterations: 5
episodes_per_iter: 8
budget: {max_calls: 5000}
