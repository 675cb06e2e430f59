"""The run directory: what is stored, and how it is read back."""
