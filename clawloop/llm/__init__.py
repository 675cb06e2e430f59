"""Model clients: one retry policy and one ledger, over a server, a local model or a mock."""
