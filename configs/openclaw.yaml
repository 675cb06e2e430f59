env_type: openclaw
env_config: {}
llm_clients:
  task: {model: gpt-4o-mini}
