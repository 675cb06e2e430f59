# The agent probes a hidden function on an OpenSleuth server, then submits code for it.
# Check the server and the model first: clawloop probe opensleuth.yaml
env_type: opensleuth
env_config:
  # base_url: http://127.0.0.1:7860   # or a list of servers; unset, the variable ENV_URL, or else this
  form: multi_turn         # or one_shot: sample inputs are probed for the agent, which replies once
  source: all              # or builtin, or hub
  # difficulty: easy       # or medium, or hard
  max_steps: 25
  # reward_range: [0, 100] # the server's worst and best reward, if they are not 0 and 1

system_prompt: You are a careful Python programmer.

llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY

n_iterations: 5
episodes_per_iter: 8
budget: {max_calls: 5000}
