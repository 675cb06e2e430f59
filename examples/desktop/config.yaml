# GRPO on screenshots: a 256M vision model learns to act on what it sees. Needs: pip install ".[local]"
# Start the stand-in desktops first, which also writes tasks.json: python examples/desktop/desktop.py
mode: weight
env_type: waa
env_config:
  tasks_path: tasks.json
  base_url: [  # each desktop holds one episode at a time
    "http://127.0.0.1:5000/1", "http://127.0.0.1:5000/2", "http://127.0.0.1:5000/3",
    "http://127.0.0.1:5000/4", "http://127.0.0.1:5000/5", "http://127.0.0.1:5000/6",
    "http://127.0.0.1:5000/7", "http://127.0.0.1:5000/8", "http://127.0.0.1:5000/9",
    "http://127.0.0.1:5000/10", "http://127.0.0.1:5000/11", "http://127.0.0.1:5000/12",
    "http://127.0.0.1:5000/13", "http://127.0.0.1:5000/14", "http://127.0.0.1:5000/15",
    "http://127.0.0.1:5000/16"]
  max_steps: 1
  settle_seconds: 0
llm_clients:
  task:
    provider: local
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    max_tokens: 10
    extra_body: {mm_processor_kwargs: {do_image_splitting: false}}  # 64 tokens a screenshot, not 832
n_iterations: 20
episodes_per_iter: 32  # 4 screens, 8 episodes of each
splits: {val: 24, test: 60}
weights: {val_every: 20}
