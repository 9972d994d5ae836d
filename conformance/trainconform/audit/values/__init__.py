"""Reads results and checkpoints as named values, and compares them. No code in a file is run."""
