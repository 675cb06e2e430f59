"""Learning a playbook: the reflector proposes, code applies, and the gate decides."""
