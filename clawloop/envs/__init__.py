"""Environments. Importing one registers it, and imports none of the packages that it runs on."""
