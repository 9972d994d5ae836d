"""Graph mode against eager mode."""
