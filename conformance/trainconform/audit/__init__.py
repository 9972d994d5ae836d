"""The resume and crash checks on a user's own command, which is seen only through its files.

One plain run is held after each file operation while its folder is recorded. That gives every state that a
kill can leave (see `trainconform.faults`), so a trial costs one run: the restart. What the saves are is
inferred from the operations, but that only picks the trials. Each verdict rests on what restarts did.
"""
