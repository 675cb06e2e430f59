# A vision agent drives a Windows Agent Arena desktop. Needs: pip install ".[waa]"
# Every rollout closes all windows in the VM. Check the VM and the model first: clawloop probe waa.yaml
env_type: waa
env_config:
  tasks_path: waa.json     # four samples, too few to learn from; name WAA's examples folder or test_all.json
  base_url: http://127.0.0.1:5000        # or a list of VMs; each holds one episode at a time
  # evaluate_url: http://127.0.0.1:5050  # the side server, one for each VM; most of WAA's tasks need it
  # skip_unsupported: true # leave out the tasks that cannot be set up or scored
  max_steps: 15
  keep_screenshots: 3
  max_image_side: 1280

system_prompt: You are an experienced Windows user.

llm_clients:
  task: {model: "${clawloop.model:strong}"}   # must read images; reads OPENAI_API_KEY

n_iterations: 5
episodes_per_iter: 8
budget: {max_calls: 5000}
