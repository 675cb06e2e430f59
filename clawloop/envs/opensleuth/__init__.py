"""The opensleuth environment."""
