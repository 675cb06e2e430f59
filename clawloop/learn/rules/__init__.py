"""Learning a playbook: the reflector proposes edits, and one model of all episodes decides which to keep."""
