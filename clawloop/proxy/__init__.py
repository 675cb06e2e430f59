"""The OpenAI chat protocol, from the server's side."""
