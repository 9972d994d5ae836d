"""The fault engine of both `run` and `audit`, for any code that writes files. Linux only.

    job --record--> history --derive--> faults --restart--> outcomes --check--> verdict

A recorder (`recorders`) turns one run into a `History`. Kill points (`kills`), failed writes (`write_faults`)
and damage (`damage`) are derived from it, and `durability` judges it. None of those starts a process.

The fault model. A killed process loses what it has buffered, and keeps what it has handed to the kernel. So
the files after a system call are the files that a kill there would leave, and one history yields every crash
state of a save. A write may also be cut at any byte. A power cut loses more: whatever was not synced. That is
judged from the order of system calls, and never simulated. Stores through mmap are seen at the next call.
"""
