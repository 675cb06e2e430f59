"""Hugging Face models on torch, in this process. Nothing imports torch before the first request."""
