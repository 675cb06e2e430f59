# Teach an agent from logged conversations that users rated. The 60 in this sample are simulated.
env_type: traces
env_config:
  path: traces.jsonl       # chat rows, an export of OpenTelemetry, Phoenix, Langfuse or LangSmith, or a served directory
  # scores_path: scores.csv   # if the ratings are in a file of their own
  # reward_key: helpfulness   # which rating, if the logs have several
  # scale: [1, 5]          # the worst rating and the best; thumbs, booleans and 0 to 1 need none
  # rubric: The reply is brief and follows the shop's policies.   # what a good reply is, for the judge

# No system_prompt: each turn is replayed with the one that was logged.
llm_clients:
  task: {model: "${clawloop.model:default}"}   # the model that your agent uses; reads OPENAI_API_KEY
  judge: {model: "${clawloop.model:strong}"}        # every score is its verdict, so name a strong one

budget: {max_calls: 5000}  # never passed
