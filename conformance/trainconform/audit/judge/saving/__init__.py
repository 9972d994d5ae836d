"""Explains a fault in saving: the file operation, the line that made it, and a fix that fits that code.

An explanation never decides a verdict.
"""
