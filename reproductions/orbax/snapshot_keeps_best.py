"""With BestN as the preservation_policy and no best_fn, earlier starts' checkpoints are never deleted.

The metrics are written only if best_fn is set. Needs orbax-checkpoint 0.12.13. Exits with 0 if that shows.
"""

import sys
import tempfile

import orbax.checkpoint as ocp


def train(folder, steps):
    best = ocp.checkpoint_managers.BestN(get_metric_fn=lambda metrics: metrics["accuracy"], n=1)
    options = ocp.CheckpointManagerOptions(preservation_policy=best)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.JsonSave({"step": step}), metrics={"accuracy": step})
        manager.wait_until_finished()
        return sorted(manager.all_steps())


with tempfile.TemporaryDirectory() as scratch:
    left = [train(scratch, steps) for steps in ([1, 2], [3, 4], [5, 6])]
print(f"with n=1, three starts leave {left}")
shown = left == [[2], [2, 4], [2, 4, 6]]
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
