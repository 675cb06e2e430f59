"""Saying where a gain came from, and what no model at all would score."""
