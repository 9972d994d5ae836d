"""The fault engine of both `run` and `audit`, for any code that writes files. Linux only.

    job --record--> history --derive--> faults --restart--> outcomes --check--> verdict

A recorder (`recorders`) turns one run into a `History`. Kill points (`kills`), failed writes (`write_faults`)
and corruption (`damage`) are derived from it, and `durability` checks it. None of those starts a process.

The fault model: a killed process loses its buffers, and keeps what it has handed to the kernel. So the files
after a system call are the files that a kill there would leave, and one history gives every crash state of a
save. A write may also stop at any byte. A power cut also loses whatever was not synced; that is worked out
from the order of system calls, never simulated. Stores through mmap are seen at the next system call.
"""
