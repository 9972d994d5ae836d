"""A small torchrun: `launcher.py COUNT SCRIPT ...` starts the ranks, and ends them all if one fails."""

import os
import sys

count, script = int(sys.argv[1]), sys.argv[2:]
pids = {
    os.posix_spawn(
        sys.executable, [sys.executable, *script], os.environ | {"RANK": str(rank), "WORLD_SIZE": str(count)}
    )
    for rank in range(count)
}
while pids:
    pid, status = os.wait()
    pids.remove(pid)
    if status:
        for other in pids:
            os.kill(other, 15)
        sys.exit(1)
