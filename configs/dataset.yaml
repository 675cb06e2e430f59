# Teach an agent from your own rows. This sample routes support tickets by a team's own conventions.
env_type: dataset
env_config:
  path: dataset.csv        # JSONL, JSON, CSV, Parquet or Excel, or a folder; relative to this file
  input_key: question      # the column that the agent is sent: a text, or a list of chat messages
  answer_key: answer       # the column with the expected answer
  grader: auto             # chosen from the answers; or exact, label, choice, fields, contains, number, regex, json, judge, or your own module:function
  stratify_by: answer      # each split gets its share of every value in this column
  # input_template: "{subject}: {body}"   # in place of input_key: a text over several columns
  # group_by: customer     # rows with the same value stay in one split
  # val_path: val.csv      # your own held-out rows; unset, they are drawn from path
  # test_path: test.csv
  # rubric: The reply is polite and names the next step.   # with grader: judge; rows then need no answer

system_prompt: You route support tickets to one of the queues billing, shipping, account and product.

llm_clients:
  task: {model: "${clawloop.model:default}"}   # reads OPENAI_API_KEY

playbook:
  nearest_examples: auto   # if it helps, show each request the rows most like it; 0 for a prompt that you can export

budget: {max_calls: 400}   # learning plans for this, and ends sooner if more calls are unlikely to help
splits: {val: 0.25, test: 0.25}   # these 48 rows show only a large gain; folds: 5 tests every row
