"""Snapshots: which are kept, what they hold, and what a restart does with them."""
