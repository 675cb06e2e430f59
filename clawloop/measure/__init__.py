"""Every figure that a user is shown: scores, gains, intervals and comparisons."""
