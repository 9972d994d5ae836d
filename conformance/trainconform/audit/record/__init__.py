"""Runs the command, and records the uninterrupted runs that later runs are compared with."""
