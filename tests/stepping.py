"""Runs scripts with the audit's agent, as forks of a process that has imported PyTorch.

A script saves by renaming a file to checkpoint.pt in its folder, and leaves a final.pt there.
"""

import json
import os
import selectors
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

from trainconform.audit.record.events import EventChannel
from trainconform.audit.runs import Event
from trainconform.audit.steps.advice import advice
from trainconform.audit.steps.diagnosis import diagnose
from trainconform.audit.values.reading import read_entries
from trainconform.faults.content import Content

_SERVER = """
import json, os, runpy, shutil, sys, traceback
import torch, torch._dynamo

def watch_saves(event, arguments, saves=[]):
    if event == "os.rename" and os.fspath(arguments[1]).endswith("checkpoint.pt"):
        saves.append(shutil.copy(arguments[0], f"{arguments[1]}.{len(saves) + 1}"))
        if channel := sys.modules.get("_trainconform_agent.channel"):
            channel.send("save", None)

for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        sys.argv = json.loads(line)
        sys.addaudithook(watch_saves)
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
"""

_LOOP = """
import copy, math, random, sys
from pathlib import Path
import numpy as np, torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset

out = Path(sys.argv[1])
torch.manual_seed(0), random.seed(0), np.random.seed(0)
inputs = torch.randn(24, 8, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
saved, start, extra = ["model", "optimizer"], 0, lambda: None

def train(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()

{before}
if (out / "checkpoint.pt").exists():
    checkpoint = torch.load(out / "checkpoint.pt", weights_only=False)
    start = checkpoint["step"]
    for name in saved:
        globals()[name].load_state_dict(checkpoint[name])
{load}
{after}
for step in range(start, {steps}):
{body}
    if (step + 1) % {every} == 0:
        checkpoint = {{name: globals()[name].state_dict() for name in saved}}
        torch.save(checkpoint | {{"step": step + 1, "extra": extra()}}, out / "draft")
        (out / "draft").replace(out / "checkpoint.pt")
{end}
torch.save(model.state_dict(), out / "final.pt")
"""


def loop(before="", load="", after="", body="train(inputs[step % 24])", end="", steps=12, every=5):
    """A script that is sound until these parts change it. `saved` names what it saves, besides `extra()`."""
    parts = {"before": before, "load": load, "after": after, "body": body, "end": end}
    inner = {name: "    " * (name in ("load", "body", "end")) for name in parts}
    parts = {name: textwrap.indent(textwrap.dedent(code), inner[name]) for name, code in parts.items()}
    return _LOOP.format(**parts, steps=steps, every=every)


class Forks:
    def __init__(self, server, channel, folder):
        self._server, self._channel, self._folder, self._runs = server, channel, folder, 0

    def run(self, script, *arguments, checkpoint=None):
        self._runs += 1
        (out := self._folder / str(self._runs)).mkdir()
        if checkpoint:
            shutil.copy(checkpoint, out / "checkpoint.pt")
        if isinstance(script, str):
            (self._folder / "train.py").write_text(script)
            script = self._folder / "train.py"
        print(json.dumps([str(script), str(out), *arguments]), file=self._server.stdin, flush=True)
        received = []
        with selectors.DefaultSelector() as selector:
            for each in (self._server.stdout, self._channel):
                selector.register(each, selectors.EVENT_READ)
            while not any(key.fileobj is self._server.stdout for key, _ in selector.select()):
                received += self._channel.receive()
        assert self._server.stdout.readline() == "0\n"
        events, saves = [], 0
        for kind, pid, data in [*received, *self._channel.receive()]:
            saves += kind == "save"
            events.append(Event(kind, pid, data, saves, 0.0))
        values = read_entries((out / "final.pt").read_bytes()).values()
        result = [(name, value.tobytes() if hasattr(value, "tobytes") else value) for name, value in values]
        return SimpleNamespace(events=events, is_cut=False, status=0, out=out, result=result)

    def restart(self, script, *arguments, save=1, rtol=0.0):
        """`lost` has what audit.exact-resume would name, with its advice, by name or else by kind."""
        runs = self.run(script, *arguments), self.run(script, *arguments)
        checkpoint = runs[0].out / f"checkpoint.pt.{save}"
        restart = self.run(script, *arguments, checkpoint=checkpoint)
        files = [Content().written(0, checkpoint.read_bytes())]
        diagnosis = diagnose(runs, restart, (save - 1, save - 1), files, rtol)
        assert diagnosis.is_compared
        is_exact = restart.result == runs[0].result
        lost, rest = {}, []
        for each in diagnosis.findings:
            if each.finding.is_lasting if is_exact else each.finding.is_cause:
                lost[each.finding.name or each.finding.kind] = f"{each}\n{advice(each.finding)}"
            else:
                rest.append(str(each))
        return SimpleNamespace(lost=lost, rest="\n".join(rest), is_exact=is_exact, runs=runs, run=restart)


@contextmanager
def forks(folder, with_agent=True):
    channel, environment = EventChannel(folder), os.environ | {"OMP_NUM_THREADS": "1"}
    if with_agent:
        channel.add_to(environment)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SERVER], env=environment, text=True, **pipes) as server:
        try:
            yield Forks(server, channel, folder)
        finally:
            server.kill()
            channel.close()
