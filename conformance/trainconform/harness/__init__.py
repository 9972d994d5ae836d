"""Runs adapter code where it can do no harm: in a child process, with a deadline, and swept up after.

pytest worker --ForkServerClient--> server (imports the adapter once) --fork--> child (runs one job)
"""
