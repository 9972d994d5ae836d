"""Kills and write errors during a save, and corruption after it."""
