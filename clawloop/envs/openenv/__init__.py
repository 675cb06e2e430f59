"""The openenv environment."""
