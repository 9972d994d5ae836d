"""Two ways to see a command's file operations, and to hold it at each: strace, or a hook in Python."""
