"""The learning loop, its gate and its learners."""
