"""What the agent saw at each optimizer step, and what that shows about a restart."""
