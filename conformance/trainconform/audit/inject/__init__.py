"""Chooses the faults to try, and runs the command with them."""
