"""The resume and crash checks on a user's own command, which is seen only through its files.

The command is a job for the engine in `trainconform.faults`. An uninterrupted run's history gives every state
that a kill can leave, so a trial costs one run: the restart. What the saves are is inferred from the
operations, but that only picks the trials. Each verdict rests on what restarts did.
"""
