# Your own agent as a Python function. From Python, `clawloop.optimize(program, rows, metric)` does the same.
env_type: function
env_config:
  program: function:route       # route(row, llm), in function.py
  metric: function:is_right     # is_right(row, output)
  path: function.csv
llm_clients:
  task: {model: gpt-6-luna}     # reads OPENAI_API_KEY; it also reflects, unless you name a reflector
budget: {max_calls: 500}
