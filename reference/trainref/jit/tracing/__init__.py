"""Follows the Python of a capture, to guard the values that it reads and to find its side effects."""
