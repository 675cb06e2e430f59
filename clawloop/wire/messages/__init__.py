"""Anthropic's Messages API."""

DEFAULT_MAX_TOKENS = 16_384
"""The limit sent with a request that has none, since the API requires one."""
