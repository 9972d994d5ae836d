"""Building a program by writing ordinary tensor code on placeholders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from trainref.arguments import check_type
from trainref.device import DTypeLike, current_device
from trainref.static.input_spec import InputSpec, example_of
from trainref.static.program import Program
from trainref.static.recorder import Recorder
from trainref.tensor import Tensor, capturing


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Inside, tensor code adds steps to `main_program`, and `minimize` makes it train.

    Layers get their first values when they are built, so `startup_program` stays empty.
    """
    check_type("main_program", main_program, Program, "a static.Program")
    if startup_program is not None:
        check_type("startup_program", startup_program, Program, "a static.Program")
    capturing.refuse("another program_guard")
    if main_program.recorder is None and main_program.steps:
        raise ValueError("a program that was captured from a layer cannot be extended")
    if not isinstance(main_program.recorder, Recorder):
        main_program.recorder = Recorder(main_program)
    with main_program.recorder.recording(), np.errstate(all="ignore"):  # the example is all zeros
        yield


def data(name: str, shape: Sequence[int | None], dtype: DTypeLike = "float32") -> Tensor:
    """Declare an input of the program that is being built. A size of None or -1 is dynamic."""
    recorder = capturing.current.recorder
    if not isinstance(recorder, Recorder) or not recorder.is_building:
        raise RuntimeError("static.data must be called inside `with static.program_guard(program):`")
    spec = InputSpec(shape, dtype, name or "")
    return recorder.add_feed(name, example_of(spec, current_device()), spec.shape, wants_gradient=False)
