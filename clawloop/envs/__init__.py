"""Environments. Each loads when it is first used, and its dependencies only when it is built."""
