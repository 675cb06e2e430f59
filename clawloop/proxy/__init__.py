"""The HTTP server that puts a model behind a chat API, for `serve` and for programs that run an episode."""
