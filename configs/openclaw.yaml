# Teach the OpenClaw agent on file and shell tasks. Needs Node 24.16+ or 26.1+, and
#   npm install --global openclaw@2026.9.6
#
# THE AGENT RUNS COMMANDS ON THIS MACHINE, as you, without asking. Each episode has its own temporary
# workspace and none of your environment variables, but that is no sandbox: run clawloop in a container,
# or set `sandbox` below. Your own OpenClaw settings are neither read nor changed.
env_type: openclaw
env_config:
  # path: tasks.jsonl      # your own tasks; unset, the 24 packaged ones. One a line, like
  #   {"instruction": "Sort names.txt.", "files": {"names.txt": "b\na"}, "expected_files": {"names.txt": "a\nb"}}
  #   A task is checked by any of: answer (with `grader`), expected_files, check (a shell command).
  tools: [read, write, edit, exec]   # without exec, it has no shell and stays inside its workspace
  timeout: 600             # seconds for an episode; start-up alone takes 10 to 30
  max_calls: 30            # model calls in an episode; it is then graded on what it has done
  max_concurrency: 2       # each OpenClaw takes most of a gigabyte
  # openclaw: ~/oc/node_modules/.bin/openclaw   # if it is not on PATH
  # node: ~/node26/bin/node
  # sandbox: bwrap --ro-bind / / --tmpfs /home --tmpfs /run --tmpfs /tmp --bind {root} {root} --dev /dev --proc /proc --unshare-pid

llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY, which OpenClaw never sees

n_iterations: 3
episodes_per_iter: 8
gate: {max_episodes: 24}          # episodes are slow, so a close call is given few
splits: {val: 0.33, test: 0.33}   # 24 tasks show only a large gain; bring a hundred or more
budget: {max_calls: 3000}
