# A program of two stages, of which the first has a wrong line. It is agent.py, beside this file.
env_type: command
env_config:
  command: [python3, agent.py]
  path: tasks.csv
  grader: contains
llm_clients:
  task: {model: gpt-6-luna, keep_models: [gpt-6.2-sol]}   # the writer asks for gpt-6.2-sol, and keeps it
budget: {max_calls: 500}
