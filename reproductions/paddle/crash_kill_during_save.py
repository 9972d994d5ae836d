"""PaddleSpeech 1.5.0: a kill while records.jsonl is rewritten leaves it empty, and restarts raise.

So they do after a kill just before, since the list still names the deleted snapshot.
Exits with 0 if both show.
"""

import contextlib
import importlib.util
import logging
import multiprocessing
import resource
import signal
import sys
import tempfile

import paddle

# Skip the packages' __init__ files, which need audio libraries.
for suffix in ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets"):
    name = f"paddlespeech{suffix}"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

from paddlespeech.t2s.training.extensions.snapshot import Snapshot  # noqa: E402
from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps):
    model = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, paddle.io.DataLoader([[0.0]] * 20))
    updater.update_core, updater.msg = lambda batch: None, ""
    updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
    trainer = Trainer(updater, (steps, "iteration"), "run")
    trainer.extend(Snapshot(max_size=2), trigger=(2, "iteration"))
    trainer.run()


def after_it_is_emptied():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # the next write kills the process


def before_it_is_opened():
    signal.raise_signal(signal.SIGKILL)


def interrupted_job(interrupt):
    def on_open(event, arguments):
        if event == "open" and str(arguments[0]).endswith("records.jsonl") and "w" in (arguments[1] or ""):
            interrupt()

    train(4)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.addaudithook(on_open)
    train(6)


for interrupt, due in [(after_it_is_emptied, IndexError), (before_it_is_opened, FileNotFoundError)]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        job = multiprocessing.get_context("fork").Process(target=interrupted_job, args=(interrupt,))
        job.start()
        job.join()
        print("the third save ended the job with", job.exitcode)
        try:
            train(8)
        except due as error:
            print(f"the restart raised {error!r}")
        else:
            sys.exit("the restart worked")
print("reproduced")
