"""PaddleSpeech 1.5.0, stopped and started again."""

import os
import signal

from cases import error_of, in_fork, main
from speech import left, train


def differs(aspect, stop, **options):
    straight, again = (train(8, out=out, **options) for out in ("straight", "again"))
    train(stop, **options)
    resumed = train(8, **options)
    courses = [[str(run[done][aspect]) for done in range(stop, 8)] for run in (straight, again, resumed)]
    return courses[0] == courses[1] != courses[2]


def epoch_order():
    return differs("batch", 4, shuffle=True)


def data_order():
    return differs("batch", 2)


def random_state():
    return differs("draw", 4)


def exact():
    return differs("weight", 2)


exact_mid_epoch = exact


def resume_per_rank():
    # One rank's sampler shows it, so nothing has to listen on the network.
    return differs("batch", 4, shuffle=True, ranks=2)


def resume_other_world():
    # Two ranks have read rows 0 to 7 of the epoch. Rank 0 of three should go on from row 8.
    train(2, ranks=2, samples=16)
    return train(3, ranks=3, samples=16)[2]["batch"] == [[0], [1]]


def sigterm():
    died_of = in_fork(
        lambda: train(8, before_step=lambda done: done == 3 and os.kill(os.getpid(), signal.SIGTERM))
    )
    return died_of == signal.SIGTERM and left() == [2]


def interrupt():
    error_of(lambda: train(8, before_step=lambda done: done == 3 and signal.raise_signal(signal.SIGINT)))
    return left() == [2]


main(globals())
