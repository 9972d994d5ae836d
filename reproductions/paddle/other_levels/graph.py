"""Paddle 3.3.1's static graphs."""

import paddle
from cases import error_of, main
from paddle import static

paddle.enable_static()


def unused_input_refused():
    used, spare = (static.data(name, [2, 3], "float32") for name in ("used", "spare"))
    error = error_of(
        lambda: static.save_inference_model("./model", [used, spare], [used * 2], static.Executor())
    )
    return isinstance(error, ValueError) and "spare" not in str(error)


def not_a_program_refused():
    return isinstance(error_of(lambda: static.Executor().run("program")), AttributeError)


main(globals())
