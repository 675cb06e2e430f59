# Serves what learn.yaml learned, and measures its gain by the customers' own thumbs.
llm_clients:
  task: {model: "${clawloop.model:default}", api_base: "http://127.0.0.1:8040/v1"}   # model.py
  judge: ${llm_clients.task}
playbook: {start_from: runs/shop}
output_dir: runs/shop-live
serve: {port: 30000, holdout: 0.1}
