"""PaddleSpeech 1.5.0's Trainer and Snapshot."""

import shutil
from pathlib import Path

import paddle
from cases import error_of, main
from speech import left, train


def failing(after, error):
    def before_step(done):
        if done == after:
            raise error

    return before_step


def on_interrupt():
    error_of(lambda: train(12, before_step=failing(5, KeyboardInterrupt)))
    return left() == [2, 4]


def saves_at_end():
    train(3)
    return left() == [2]


def keeps_last_good():
    train(8, bad_step=5)
    states = [paddle.load(str(path))["main_params"] for path in Path("run/checkpoints").glob("*.pdz")]
    return [bool(state["weight"].isnan().all()) for state in states] == [True] * 2


def limit_lowered():
    train(10, keep=5)
    train(16, keep=2)
    return len(left()) == 5


def zero_limit():
    train(4, keep=0)
    return isinstance(error_of(lambda: train(8, keep=0)), IndexError)


def moved_folder():
    train(4)
    shutil.move("run", "moved")
    return isinstance(error_of(lambda: train(8, out="moved")), ValueError)


def old_file_removed():
    train(4)
    Path("run/checkpoints/snapshot_iter_2.pdz").unlink()
    return isinstance(error_of(lambda: train(8)), FileNotFoundError)


main(globals())
