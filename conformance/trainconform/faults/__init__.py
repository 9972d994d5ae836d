"""Ways to kill a save and to fail its writes, for any code that writes files. Linux only.

The fault model. A killed process loses what it has buffered, and keeps what it has handed to the kernel. So
the files of a process that is stopped after a system call are the files that a kill there would leave, and
one stopped run yields every crash state of a save. A write may also be cut at any byte. A power cut loses
more: whatever was not synced. That is judged from the order of system calls, and never simulated. Stores
through mmap are seen only at the next system call.
"""
