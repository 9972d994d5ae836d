"""Train a classifier on scikit-learn's handwritten digits.

    pip install scikit-learn
    python examples/digits.py

Kill it at any point and run it again: it resumes from its last snapshot and reaches the same final weights.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.io import DataLoader, Dataset
from trainref.optimizer import AdamW
from trainref.optimizer.lr import ExponentialDecay
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope
from trainref.training import (
    Evaluator,
    JsonLog,
    ProgressBar,
    Publisher,
    Snapshot,
    StandardUpdater,
    Trainer,
    report,
)


class Digits(Dataset):
    """8x8 images, flattened and scaled to [0, 1], with random noise as augmentation."""

    def __init__(self, images, labels, noise=0.0):
        self.images, self.labels, self.noise = images / 16, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] + np.random.normal(0, self.noise, 64)
        return image.astype("float32"), self.labels[index]


class Updater(StandardUpdater):
    def update_core(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        report("loss", loss)


class Accuracy(Evaluator):
    def evaluate_core(self, batch):
        images, labels = batch
        report("accuracy", (self.model(images).argmax(axis=1) == labels).astype("float32").mean())


class WeightNorm(FetchHandler):
    """Called periodically from the monitor's thread, while training continues."""

    def handler(self, res_dict):
        norm = np.linalg.norm(res_dict["weight"])
        print(f"monitor: at iteration {res_dict['iteration']} the first layer's norm is {norm:.2f}")


def make_loaders():
    """Return the training (60%), validation (20%) and test (20%) loaders."""
    images, labels = load_digits(return_X_y=True)
    train, rest = train_test_split(np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0)
    validation, test = train_test_split(rest, test_size=0.5, stratify=labels[rest], random_state=0)
    return (
        DataLoader(Digits(images[train], labels[train], noise=0.1), batch_size=32, shuffle=True),
        DataLoader(Digits(images[validation], labels[validation]), batch_size=128),
        DataLoader(Digits(images[test], labels[test]), batch_size=128),
    )


def main(out, epochs, device):
    trainref.set_device(device)
    trainref.seed(0)
    trainref.autotune.set_config({"dataloader": {"enable": True}, "kernel": {"enable": True}})
    train_loader, validation_loader, test_loader = make_loaders()
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 10))
    schedule = ExponentialDecay(0.005, gamma=0.97)
    updater = Updater(model, AdamW(schedule, parameters=model.parameters()), train_loader)
    scope = Scope()

    trainer = Trainer(updater, (epochs, "epoch"), out)
    trainer.extend(lambda _: schedule.step(), name="schedule", trigger=(1, "epoch"))
    trainer.extend(Accuracy(model, validation_loader), trigger=(1, "epoch"))
    trainer.extend(JsonLog(), trigger=(1, "epoch"))
    trainer.extend(ProgressBar())
    trainer.extend(Publisher(scope))  # exposes the weights and counters to the monitor
    snapshot = Snapshot(max_size=2, keep_best="accuracy", mode="max")
    trainer.extend(snapshot, trigger=(1, "epoch"))

    handler = WeightNorm({"weight": "0.weight", "iteration": "iteration"}, period_secs=1)
    with FetchHandlerMonitor(scope, handler):
        trainer.run()

    # Test the weights with the best validation accuracy, which need not be the last ones.
    model.set_state_dict(trainref.load(snapshot.best_path)["main_params"])
    print(f"best snapshot: {snapshot.best_path}")
    print(f"autotuned num_workers: {train_loader.num_workers}")
    print(f"held-out accuracy: {Accuracy(model, test_loader).evaluate()['accuracy']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="result/digits", help="folder for snapshots and the log")
    parser.add_argument("--epochs", type=int, default=60, help="number of epochs to train")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="device to train on")
    arguments = parser.parse_args()
    try:
        main(arguments.out, arguments.epochs, arguments.device)
    except trainref.device.DeviceUnavailable as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
