"""The fault engine of both `run` and `audit`, for any code that writes files. Linux only.

    job --record--> history --derive--> faults --restart--> outcomes --check--> verdict

A recorder (`recorders`) turns one run into a `History`. Kill points (`kills`), `power_cuts`, failed writes
(`write_faults`) and corruption (`damage`) are derived from it, and `durability` checks it. None of those
starts a process.

The fault model: a killed process loses its buffers, and keeps what it has handed to the kernel. So the files
after a system call are the files that a kill there would leave, and one history gives every crash state of a
save. A write may also stop at any byte. Stores through mmap are seen at the next system call. A power cut
may also lose what was not synced, as `power_cuts` sets out.
"""
