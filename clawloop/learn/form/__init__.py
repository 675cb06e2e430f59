"""Holding replies to the answers that exist, where that scores more on val."""
