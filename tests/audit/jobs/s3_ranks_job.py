"""For mpiexec: each rank uploads its shard, and the last rank then commits the save."""

import io
import sys

import numpy as np
import obstore
from mpi4py import MPI

store, world = obstore.store.from_url(sys.argv[1]), MPI.COMM_WORLD
shard, start = np.zeros(500), 0


def put(name, array):
    np.savez(buffer := io.BytesIO(), array)
    store.put(name, buffer.getvalue())


commits = [each["path"] for each in store.list().collect() if each["path"].endswith("/done")]
if newest := world.bcast(max(commits, default="").removesuffix("/done")):
    start = int(newest.removeprefix("step-"))
    shard = np.load(io.BytesIO(store.get(f"{newest}/rank{world.rank}.npz").bytes()))["arr_0"]
for step in range(start + 1, 5):
    shard = 0.9 * shard + world.allreduce(shard.sum()) / 1000 + np.sin(step + world.rank)
    # Without the barrier, rank 1 is still last unless rank 0 is held back.
    if "--no-barrier" in sys.argv and world.rank == 1:
        world.recv(source=0)
        for _ in range(5):
            store.list().collect()
    elif "--no-barrier" in sys.argv:
        world.send(None, dest=1)
    put(f"step-{step}/rank{world.rank}.npz", shard)
    if "--no-barrier" not in sys.argv:
        world.barrier()
    if world.rank == 1:
        store.put(f"step-{step}/done", b"")
shards = world.gather(shard)
if world.rank == 0:
    put("final.npz", np.stack(shards))
