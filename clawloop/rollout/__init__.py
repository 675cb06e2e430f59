"""Playing many episodes."""
