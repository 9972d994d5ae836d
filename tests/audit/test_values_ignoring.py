import argparse
import datetime
import hashlib
import json
import pathlib
import pickle
import random
import time
import uuid

import numpy as np
import pytest

from trainconform.audit.values.comparer import Comparer
from value_files import Run, compared, differences

WEIGHTS = np.linspace(0, 1, 7)


def chance(run):
    return random.Random(run.number)


def now(run):
    return run.began + 1 + chance(run).random()


def moment(run, zone=None):
    return datetime.datetime.fromtimestamp(now(run), zone)


def elapsed(run, scale=1):
    return (run.began + chance(run).uniform(1, 3) * scale) - run.began


def counted(run):
    """As two readings of `time.perf_counter` give it."""
    start = time.monotonic_ns()
    return (start + chance(run).randrange(10**9)) / 1e9 - start / 1e9


def token(run, length=8):
    return "".join(chance(run).choices("abcdefghijklmnopqrstuvwxyz0123456789_", k=length))


def random_uuid(run):
    return uuid.UUID(int=chance(run).getrandbits(128), version=4)


def left_by(run, state, weights=WEIGHTS):
    found = state(run)
    if isinstance(found, str):
        return run.leaving({"f": found.encode(), "w": pickle.dumps(weights)})
    return run.leaving(pickle.dumps({"w": weights, **found}))


def learnt(state, weights=WEIGHTS, **options):
    comparer = Comparer(0, **options)
    return comparer, comparer.learn(*(left_by(Run(number), state, weights) for number in (0, 1)))


NOT_TRAININGS = {
    "seconds": lambda run: {"x": now(run)},
    "whole seconds": lambda run: {"x": int(now(run))},
    "nanoseconds": lambda run: {"x": np.int64(now(run) * 1e9)},
    "monotonic": lambda run: {"x": now(run) - time.time() + time.monotonic()},
    "datetime": lambda run: {"x": moment(run), "y": moment(run, datetime.UTC)},
    "datetime64": lambda run: {"x": np.datetime64(moment(run))},
    "iso": lambda run: {"x": moment(run, datetime.timezone(datetime.timedelta(hours=-7))).isoformat()},
    "ctime": lambda run: {"x": f"saved on {time.ctime(now(run))}."},
    "run name": lambda run: {"x": f"runs/exp_{moment(run):%Y%m%d_%H%M%S}_{run.pid}/a.pt"},
    "tensorboard": lambda run: {"x": f"runs/{moment(run):%b%d_%H-%M-%S}_host"},
    "list of times": lambda run: {"x": [now(run), now(run) + 1]},
    "rows with times": lambda run: {"x": [(0.5, now(run)), (0.25, now(run) + 1)]},
    "a time as a key": lambda run: {"x": {moment(run).isoformat(): 0.5}},
    "pid": lambda run: {"x": run.pid, "y": f"worker{run.pid}"},
    "uuid": lambda run: {"x": random_uuid(run), "y": random_uuid(run).hex, "z": f"id {random_uuid(run)}"},
    "token": lambda run: {"x": f"/tmp/tmp{token(run)}", "y": chance(run).randbytes(16).hex()},
    "address": lambda run: {"x": f"<Net object at {0x7F12_3456_7000 + 4096 * run.number:#x}>"},
    "an address as a key": lambda run: {"x": {0x7F12_3456_7000 + 4096 * run.number: 0.5}},
    "elapsed": lambda run: {"elapsed": elapsed(run), "trainTime": round(elapsed(run), 2)},
    "milliseconds": lambda run: {"x": elapsed(run) * 1000, "time_ms": int(elapsed(run) * 1000)},
    "short and nameless": lambda run: {"x": elapsed(run, 0.01)},
    "perf_counter": lambda run: {"seconds": counted(run)},
    "timedelta": lambda run: {"x": (span := datetime.timedelta(seconds=elapsed(run))), "y": str(span)},
    "list of durations": lambda run: {"epoch_times": [elapsed(run, 0.3), elapsed(run, 0.4)]},
    "rates": lambda run: {
        "train_runtime": round(elapsed(run), 4),
        "train_samples_per_second": round(96 / elapsed(run), 3),
        "mean_step_time": elapsed(run) / 12,
    },
    "an exact rate with any name": lambda run: {"elapsed": elapsed(run), "x": 96 / elapsed(run)},
    "csv": lambda run: f"step,at,time,loss\n1,{now(run)},{elapsed(run):.3f},0.5\n2,{now(run)},0.001,0.25\n",
    "csv with dates": lambda run: f"at,loss\n{moment(run)},0.5\n{moment(run)},0.25\n",
    "log": lambda run: (
        f"[{moment(run):%H:%M:%S}] loss 0.5 ({elapsed(run):.2f}s)\nelapsed={elapsed(run):.1f}\n"
    ),
    "json lines": lambda run: "".join(json.dumps({"at": now(run), "loss": n}) + "\n" for n in (0.5, 0.25)),
}


@pytest.mark.parametrize("kind", NOT_TRAININGS)
def test_what_behaves_as_a_clock_or_an_identifier_is_ignored_and_listed(kind):
    state = NOT_TRAININGS[kind]
    comparer, found = learnt(state)
    assert not found.differences and found.ignored and found.compared
    for number in range(2, 12):
        assert comparer.compare(left_by(Run(0), state), left_by(Run(number), state)).differences == []
    assert comparer.compare(left_by(Run(0), state), left_by(Run(2), state, WEIGHTS + 1)).differences
    assert Comparer(0).compare(left_by(Run(0), state), left_by(Run(2), state)).differences


UNSEEDED = {
    "loss": lambda run: {"loss": chance(run).random()},
    "float32 loss": lambda run: {"loss": float(np.float32(2 + chance(run).random()))},
    "rounded loss": lambda run: {"loss_ms": round(chance(run).random(), 4)},
    "float16 loss": lambda run: {"loss": float(np.float16(0.01 + chance(run).random() / 100))},
    "near a rate": lambda run: {"accuracy": round(1 / elapsed(run), 2), "elapsed": elapsed(run)},
    "accuracy": lambda run: {"accuracy": (40 + run.number) / 64},
    "count": lambda run: {"correct": 1 + run.number},
    "named like a time": lambda run: {"diffusion_time": chance(run).random()},
    "longer than the run": lambda run: {"elapsed": 100.0 + run.number},
    "near the present": lambda run: {"tokens_seen": int(run.began) + 12_000},
    "twelve digits": lambda run: {"x": str(202401011200 + run.number)},
    "another day": lambda run: {"x": datetime.datetime(2020, 1, 1 + run.number)},
    "seed": lambda run: {"seed": chance(run).getrandbits(32), "text": str(chance(run).getrandbits(64))},
    "label": lambda run: {"x": ["positive", "negative"][run.number]},
    "tensor": lambda run: {"time": np.random.default_rng(run.number).random(5)},
    "float32 tensor": lambda run: {"time": np.full(3, 1 + run.number, "f4")},
    "beside a time": lambda run: {"x": [now(run), chance(run).random()]},
    "beside a duration": lambda run: {"accuracy": round(chance(run).random(), 2), "elapsed": elapsed(run)},
    "in a log": lambda run: f"{moment(run)} loss {chance(run).random():.4f}\n",
    "in a csv": lambda run: f"time,loss\n{now(run)},{chance(run).random():.4f}\n",
}


@pytest.mark.parametrize("kind", UNSEEDED)
def test_what_training_decides_stays_a_difference(kind):
    _, found = learnt(UNSEEDED[kind])
    assert found.differences and not any(each.may_be_a_clock for each in found.differences)


@pytest.mark.parametrize("uptime", [30.0, 3e7])
def test_a_float_of_all_its_digits_is_no_duration_whatever_its_name(monkeypatch, uptime):
    monkeypatch.setattr(time, "monotonic", lambda: uptime)
    assert learnt(UNSEEDED["named like a time"])[1].differences


def test_unseeded_numbers_are_not_taken_for_durations_by_chance():
    forms = [float, lambda x: float(np.float32(x)), lambda x: round(x, 3), lambda x: int(x * 200) / 200]
    for seed in range(100):
        draws = random.Random(seed)
        for form in forms:
            values = [form(draws.uniform(0.05, 4)) for _ in range(2)]
            _, found = learnt(lambda run, values=values: {"loss": values[run.number]})
            assert bool(found.differences) == (values[0] != values[1]), values


def test_a_hash_of_unseeded_weights_is_no_token():
    def state(run):
        return {"step": 12, "lr": 0.1, "sha": hashlib.sha256(bytes([run.number])).hexdigest()}

    assert str(learnt(state, weights=None)[1]).endswith(
        "if it does not depend on training, give --ignore sha"
    )


@pytest.mark.parametrize("name", ["tokens_seen", "diffusion_time", "loss_ms", "elapsed"])
@pytest.mark.parametrize("base", [0, int(Run(0).began)])
def test_a_value_that_uninterrupted_runs_share_is_compared(name, base):
    comparer, _ = learnt(lambda run: {name: base + 2})
    runs = left_by(Run(0), lambda run: {name: base + 2}), left_by(Run(2), lambda run: {name: base + 1})
    assert [each.name for each in comparer.compare(*runs, resumed=True).differences] == [name]


@pytest.mark.parametrize("shape", ["%Y-%m-%d %H:%M", "saved at %H:%M", "%Y%m%d"])
def test_a_coarse_clock_asks_for_one_more_run(shape):
    def state(run):
        return {"x": moment(run).strftime(shape)}

    first, late, later = (left_by(Run(number), state) for number in (0, 9000, 9001))
    comparer = Comparer(0)
    comparer.learn(first, first)
    assert [each.may_be_a_clock for each in comparer.compare(first, late).differences] == [True]
    assert not comparer.learn(first, later).differences
    assert not comparer.compare(first, late).differences


def test_a_row_that_two_runs_shared_is_ignored_like_the_other_rows():
    def log(*spans):
        return lambda run: {"log": [{"time": span, "loss": 0.5} for span in spans]}

    comparer, _ = learnt(lambda run: log(0.1, 0.2 + run.number)(run))
    found = comparer.compare(left_by(Run(0), log(0.1, 0.2)), left_by(Run(2), log(0.3, 0.4)))
    assert not found.differences and len(found.ignored) == 2


@pytest.mark.parametrize("lost", [None, [], [Run(2).began]])
def test_a_clock_that_a_restart_loses_is_a_difference(lost):
    for kind in ("seconds", "list of times"):
        comparer, _ = learnt(NOT_TRAININGS[kind])
        runs = left_by(Run(0), NOT_TRAININGS[kind]), left_by(Run(2), lambda run: {"x": lost})
        assert comparer.compare(*runs).differences


def test_a_file_may_be_named_after_the_time():
    def files(number, content=b"0.5"):
        return Run(number).leaving({f"final-{moment(Run(number)):%Y%m%d-%H%M%S}.txt": content})

    comparer = Comparer(0)
    assert not comparer.learn(files(0), files(1)).differences
    assert not comparer.compare(files(1), files(2)).differences
    assert comparer.compare(files(0), files(2, b"0.6")).differences


def test_a_pickled_path_in_the_runs_own_folder():
    files = (pickle.dumps(pathlib.Path(Run(number).folder, "out")) for number in (0, 1))
    assert differences(*files) == []


@pytest.mark.parametrize(
    ("state", "is_result"),
    [
        (lambda run: {"at": now(run)}, False),
        (lambda run: {"at": int(Run(0).began), "day": f"{moment(Run(0)):%Y-%m-%d}"}, False),
        (lambda run: {"at": now(run), "status": "done", "ok": True, "notes": "", "rows": []}, False),
        (lambda run: {"text": f"finished at {moment(run)}", "empty": np.zeros(0)}, False),
        (lambda run: {"at": now(run), "loss": 0.5}, True),
        (lambda run: {"text": f"loss 0.5 at {moment(run)}"}, True),
        (lambda run: {"sha": "ab12cd34"}, True),
        (lambda run: {"labels": ["cat", "dog"] * 20}, True),
    ],
)
def test_whether_anything_is_left_to_compare(state, is_result):
    _, found = learnt(state, weights=None)
    assert not found.differences and bool(found.compared) == is_result


@pytest.mark.parametrize("key", ["speed", "log.*.speed", "log", "sp*", "f", "f, log.0.speed"])
def test_ignore(key):
    first, second = (json.dumps({"log": [{"speed": n}], "w": 1}).encode() for n in (1, 2))
    found = compared(first, second, ignore=[key, "peed"])
    assert not found.differences and found.unused_ignores == ["peed"]
    assert found.ignored == [f"f, log.0.speed: --ignore {key}"]
    assert found.compared == (key != "f")


@pytest.mark.parametrize("shape", ["loss,speed\n{},{}\n", "loss={} speed={}\n", "loss: {}\nspeed: {}\n"])
def test_ignore_in_a_text(shape):
    first, second, third = (shape.format(*each).encode() for each in [(0.5, 1), (0.5, 2), (0.6, 2)])
    assert not differences(first, second, ignore=["speed"])
    assert differences(first, third, ignore=["speed"])
    assert compared(first, first, ignore=["speed"]).unused_ignores == []


CHECKPOINT = f"{Run(1).folder}/out/last.pt"


@pytest.mark.parametrize(
    ("words", "plain", "resumed"),
    [
        ("--init_from=resume", {"init_from": "scratch"}, {"init_from": "resume"}),
        ("--resume", {"init_from": "scratch"}, {"init_from": "resume"}),
        ("--resume", argparse.Namespace(resume=False), argparse.Namespace(resume=True)),
        ("--auto-resume", {}, {"auto_resume": True}),
        ("--no-fresh", {"fresh": True}, {"fresh": False}),
        ("--resume 1", {"resume": 0}, {"resume": 1}),
        ("+trainer.resume=true", {"resume": False}, {"resume": True}),
        ("--resume {out}/last.pt", {"resume": ""}, {"resume": CHECKPOINT}),
        ("-r {latest}", {"path": None}, {"path": pathlib.Path(CHECKPOINT)}),
        ("--resume {latest}", ["a.py"], ["a.py", "--resume", CHECKPOINT]),
        ("--resume", [], ["--resume"]),
        ("--resume {latest}", "python a.py --lr 1", f"python a.py --lr 1 --resume {CHECKPOINT}"),
        ("--resume", "['a.py']", "['a.py', '--resume']"),
        ("--resume {latest}", "Namespace(lr=1, resume=None)", f"Namespace(lr=1, resume='{CHECKPOINT}')"),
    ],
)
def test_a_record_of_the_flags_is_no_difference_in_a_restart(words, plain, resumed):
    files = [pickle.dumps({"config": each}) for each in (plain, resumed)]
    found = compared(*files, resume_args=words.split())
    assert not found.differences and found.ignored[0].endswith("records --resume-args")
    runs = (Run(number).leaving(each) for number, each in enumerate(files))
    assert Comparer(0, resume_args=words.split()).compare(*runs).differences


@pytest.mark.parametrize(
    ("words", "plain", "resumed"),
    [
        ("--epoch 3", {"epoch": 12}, {"epoch": 3}),
        ("--resume 1", {"step": 0}, {"step": 1}),
        ("--resume", {"resume_count": 0}, {"resume_count": 1}),
        ("--resume", {"stopped": False}, {"stopped": True}),
        ("--resume", {"resume": np.zeros(2)}, {"resume": np.ones(2)}),
        ("--resume {latest}", {"best": f"{Run(0).folder}/out/best.pt"}, {"best": CHECKPOINT}),
        ("--resume {latest}", {"error": None}, {"error": "diverged"}),
        ("--resume", "a.py --lr 1", "a.py --lr 2 --resume"),
        ("--resume", ["a.py"], ["a.py", "--resume", "--fast"]),
    ],
)
def test_the_flags_excuse_nothing_else(words, plain, resumed):
    assert differences(pickle.dumps(plain), pickle.dumps(resumed), resume_args=words.split())
