# A 135M model learns sums from a 360M teacher. It needs no key and no GPU: pip install ".[local]".
# Only the test rows have answers, so all that the student learns comes from the teacher.
mode: weight
env_type: dataset
env_config: {path: questions.csv, test_path: test.csv, grader: number}
system_prompt: Answer in one short sentence.
llm_clients:
  # The prices are made up, in proportion to the models' sizes. Without them, only tokens are compared.
  task:
    provider: local
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    temperature: 0
    max_tokens: 40
    input_price: 0.135
    output_price: 0.135
  teacher:
    provider: local
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0
    max_tokens: 40
    input_price: 0.36
    output_price: 0.36
splits: {val: 40}
weights: {warm_start: true}
n_iterations: 0   # the warm start alone, with no GRPO after it
