"""`trainconform audit`: the resume and crash checks on a user's own command, seen only through its files.

    plan -> record -> inject -> judge -> report

`record` runs the command uninterrupted, and `checkpoints` finds the saves in its file operations. That
history gives every state that a kill can leave, so `inject` needs one run per kill point: the restart. The
inferred saves only choose which faults to try. `judge` bases each verdict on what the restarts did.
"""
