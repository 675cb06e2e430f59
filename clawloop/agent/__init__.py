"""The agent, and the policy that it follows."""
