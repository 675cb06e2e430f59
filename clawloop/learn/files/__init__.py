"""Placing and checking edits to `playbook.files`. The playbook learner proposes and tries them."""
