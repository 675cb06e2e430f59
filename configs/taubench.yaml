# Customer service with tools and a simulated user, scored by tau-bench's own evaluator.
# Needs: pip install ".[taubench]", and OPENAI_API_KEY for the models below.
# An episode is about 20 model calls. See the plan first: clawloop run taubench.yaml --dry-run
env_type: taubench
env_config:
  domain: retail  # or airline, telecom, mock
  task_split: base  # its train and test lists together; its test tasks are held out
  num_trials: 1  # plays of each test task; 4 gives pass^1 to pass^4
  # task_ids: [0, 1, 2]  # only these
  # num_tasks: 40  # only the first so many
  # max_steps: 200  # agent, user and tool turns; reaching it scores 0
  # max_concurrency: 8  # if your rate limit needs fewer episodes at a time
# The agent is sent the benchmark's own prompt and policy; a system_prompt would go before them.
llm_clients:
  task: {model: "${clawloop.model:default}"}
  user: {model: "${clawloop.model:strong}"}  # scores compare only under the same simulated user
  judge: {model: "${clawloop.model:strong}"}  # called only for tasks that are graded in natural language
  reflector: {model: "${clawloop.model:strong}"}
n_iterations: 3
episodes_per_iter: 16
splits: {val: 0.3, test: 0.35}  # val comes out of the train list; test is the benchmark's own, if it has one
playbook:
  trace_tokens: 24000  # these conversations are long
gate:
  max_episodes: 102  # caps the last comparison with the baseline, since episodes are dear
budget:
  max_calls: 12000
