"""Fetch monitors."""
