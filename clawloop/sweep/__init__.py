"""Searching over configs, with trials that workers on any machine pull from an Optuna study."""
