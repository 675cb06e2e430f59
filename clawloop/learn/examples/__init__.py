"""Showing each request the train tasks that are most like it."""
