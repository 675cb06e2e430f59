"""The waa environment."""
