"""The command environment."""
