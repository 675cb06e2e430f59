"""The config models, and loading them from files and overrides."""
