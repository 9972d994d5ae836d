"""Reads results and checkpoints as named values, and compares them. It never runs code from a file.

Every byte is read as a value, known to hold no value, or compared as a byte. A value that differs is ignored
only if the runs show that training does not decide it, and the report then lists it.
"""
