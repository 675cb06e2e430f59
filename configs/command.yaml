# Teach an agent of your own, without changing it. It only has to read OPENAI_BASE_URL and OPENAI_API_KEY,
# or ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY, as the SDKs do.
# It runs on this machine, as you, in a temporary workspace. `sandbox: bubblewrap` confines it to that.
env_type: command
env_config:
  command: python3 command.py   # gets the instruction on stdin, and prints its answer
  # command: [my-agent, --task, "{instruction}"]   # or as an argument
  path: command.csv        # tasks: instruction, files, and any of answer, expected_files, check
  grader: exact            # a branch name is read by a program; or auto, label, choice, fields, contains, number, regex, json, judge, module:function
  timeout: 120             # seconds for an episode
  max_concurrency: 8
  # pass_env: [PYTHONPATH, SEARCH_API_KEY]   # it gets no other variables of yours but PATH and locale

llm_clients:
  task: {model: "${clawloop.model:default}"}   # answers whichever model the program asks for; reads OPENAI_API_KEY

n_iterations: 3
episodes_per_iter: 8
