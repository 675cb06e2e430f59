"""Holding the returned agent to `constraints`, whichever learners made it."""
