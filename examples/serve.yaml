# clawloop serve serve.yaml, and give your agent the base URL http://127.0.0.1:30000/v1
# and the API key in runs/live/serve.token
llm_clients:
  task: {model: "${clawloop.model:default}", timeout: 600}   # where requests go; name the model that your agent asks for
  judge: {model: "${clawloop.model:strong}"}                     # rates turns, and grades their replays
  reflector: {model: "${clawloop.model:strong}"}                 # proposes rules
output_dir: runs/live                        # a restart goes on from here
budget: {max_calls: 20000}                   # caps learning; your agent's own requests are never refused
# playbook: {start_from: runs/tickets}       # begin with what an earlier run learned

serve:
  port: 30000
  # Unless one of these is set, a step starts only with `clawloop train-step`.
  # learn_after_episodes: 32
  # learn_after_idle_minutes: 30
  # holdout: 0.1                             # measures the live gain against the bare agent
  # canary: 0.1                              # users try each new version, in place of `clawloop approve`
  # rubric: Replies are short, and name the next step.
  # host: 0.0.0.0                            # plain HTTP: put TLS in front of it
  # token: ${oc.env:CLAWLOOP_TOKEN}          # opens every route; unset, one is made
  # api_key: ${oc.env:AGENT_KEY}             # opens chat alone; unset, one is made
