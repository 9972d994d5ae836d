"""Train the digits classifier on multiple ranks, with a sharded optimizer.

    pip install scikit-learn mpi4py mpich
    mpiexec -n 2 python examples/digits_parallel.py --kill-at 500    # kills one rank, which ends the job
    mpiexec -n 2 python examples/digits_parallel.py                  # resumes from the last snapshot

The final weights match an uninterrupted run's. You can also resume with a different number of ranks.
"""

import argparse
import signal
from pathlib import Path

from digits import Accuracy, Updater, make_loaders

import trainref
import trainref.distributed as dist
from trainref import nn
from trainref.io import DataLoader, DistributedBatchSampler
from trainref.optimizer import AdamW
from trainref.optimizer.lr import ExponentialDecay
from trainref.training import JsonLog, ProgressBar, Snapshot, Trainer


def main(out, epochs, kill_at):
    trainref.seed(0)
    train_loader, validation_loader, test_loader = make_loaders()
    dataset = train_loader.dataset
    # Split a global batch of about 32 samples among the ranks.
    sampler = DistributedBatchSampler(dataset, max(1, 32 // dist.get_world_size()), shuffle=True)

    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 10))
    schedule = ExponentialDecay(0.005, gamma=0.97)
    optimizer = AdamW(schedule, parameters=model.parameters())
    # "os_g" shards the optimizer state and the gradients (ZeRO stage 2).
    model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level="os_g")

    trainer = Trainer(
        Updater(model, optimizer, DataLoader(dataset, batch_sampler=sampler)), (epochs, "epoch"), out
    )
    trainer.extend(lambda _: schedule.step(), name="schedule", trigger=(1, "epoch"))
    trainer.extend(Accuracy(model, validation_loader), trigger=(1, "epoch"))
    trainer.extend(JsonLog(), trigger=(1, "epoch"))
    trainer.extend(ProgressBar())
    trainer.extend(Snapshot(max_size=2), trigger=(1, "epoch"))
    if kill_at and dist.get_rank() == dist.get_world_size() - 1:
        trainer.extend(lambda _: signal.raise_signal(signal.SIGKILL), trigger=(kill_at, "iteration"))
    trainer.run()

    if dist.get_rank() == 0:
        print(f"held-out accuracy: {Accuracy(model, test_loader).evaluate()['accuracy']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="result/digits-parallel", help="folder for snapshots")
    parser.add_argument("--epochs", type=int, default=60, help="number of epochs to train")
    parser.add_argument(
        "--kill-at", type=int, metavar="ITERATION", help="kill the last rank at this iteration"
    )
    arguments = parser.parse_args()
    main(arguments.out, arguments.epochs, arguments.kill_at)
