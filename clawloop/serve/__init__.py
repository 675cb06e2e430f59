"""Serving live traffic, and learning from it."""
