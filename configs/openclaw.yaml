# Teach the OpenClaw agent on file and shell tasks. Needs Node 24.16+ or 26.1+, and
#   npm install --global openclaw@2026.9.6
#
# The agent runs shell commands, confined to its workspace by bubblewrap (apt install bubblewrap). It can
# use the network. Your own OpenClaw settings are neither read nor changed.
env_type: openclaw
env_config:
  # path: tasks.jsonl      # your own tasks; unset, the 24 packaged ones. One a line, like
  #   {"instruction": "Sort names.txt.", "files": {"names.txt": "b\na"}, "expected_files": {"names.txt": "a\nb"}}
  #   A task is checked by any of: answer (with `grader`), expected_files, check (a shell command).
  tools: [read, write, edit, exec]   # exec is a shell
  timeout: 600             # seconds for an episode; start-up alone takes 10 to 30
  max_calls: 30            # model calls in an episode; it is then graded on what it has done
  max_concurrency: 2       # each OpenClaw takes most of a gigabyte
  # openclaw: ~/oc/node_modules/.bin/openclaw   # if it is not on PATH
  # node: ~/node26/bin/node
  # sandbox: none          # where bubblewrap cannot run; the agent can then read and change all your files

llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY, which OpenClaw never sees

n_iterations: 3
episodes_per_iter: 8
gate: {max_episodes: 24}          # episodes are slow, so a close call is given few
splits: {val: 0.33, test: 0.33}   # 24 tasks show only a large gain; bring a hundred or more
budget: {max_calls: 3000}
