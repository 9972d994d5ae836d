"""Small computations that run unchanged on trainref and on Paddle, each giving a list of arrays.

Run as a script, this writes real Paddle's results to the file that its argument names.
"""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def integers(high, *shape):
    return np.random.default_rng(1).integers(high, size=shape)


def prepared(layer):
    """Give a layer float64 values that are the same in both frameworks."""
    layer.to(dtype="float64")
    for seed, tensor in enumerate(layer.state_dict().values()):
        tensor.set_value(np.random.default_rng(seed).uniform(0.1, 1, tensor.shape))
    return layer


def differentiated(fw, function, *arrays):
    """Return a function's output, and the gradients of its float inputs."""
    inputs = [fw.to_tensor(array, stop_gradient=array.dtype.kind != "f") for array in arrays]
    out = function(*inputs)
    (out * fw.to_tensor(np.asarray(values(*out.shape, seed=9)))).sum().backward()
    return [out.numpy(), *(x.grad.numpy() for x in inputs if x.grad is not None)]


def layer_case(build, *arrays):
    def run(fw):
        layer = prepared(build(fw.nn))
        results = differentiated(fw, layer, *arrays)
        results += [p.grad.numpy() for p in layer.parameters() if not p.stop_gradient]
        layer.eval()
        results.append(layer(*map(fw.to_tensor, arrays)).numpy())
        state = layer.state_dict()
        return [*results, *(tensor.numpy() for tensor in state.values()), np.array(list(state), str)]

    return run


def function_case(function, *arrays):
    return lambda fw: differentiated(fw, lambda *inputs: function(fw, *inputs), *arrays)


def small_model(fw):
    return prepared(fw.nn.Sequential(fw.nn.Linear(3, 3), fw.nn.Tanh(), fw.nn.Linear(3, 3)))


def train(fw, model, optimizer, steps, schedule=None):
    for _ in range(steps):
        loss = fw.nn.MSELoss()(model(fw.to_tensor(values(6, 3))), fw.to_tensor(values(6, 3, seed=2)))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if schedule is not None:
            schedule.step()
    return [parameter.numpy() for parameter in model.parameters()]


def optimizer_case(build):
    def run(fw):
        model = small_model(fw)
        return train(fw, model, build(fw, model), steps=8)

    return run


def groups(model, **options):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **options}]


def schedule_case(build):
    def run(fw):
        schedule = build(fw.optimizer.lr)
        rates = []
        for epoch in [*itertools.repeat(None, 25), 4, None]:
            rates.append(schedule())
            schedule.step(epoch)
        return [np.array([*rates, schedule()]), np.array(sorted(schedule.state_dict()))]

    return run


def resumable(fw):
    model = small_model(fw)
    lr = fw.optimizer.lr
    schedule = lr.LinearWarmup(lr.StepDecay(0.125, 2, 0.5), 2, 0.0, 0.125)
    return model, fw.optimizer.AdamW(schedule, parameters=model.parameters(), weight_decay=0.25), schedule


def interrupted(fw):
    """Return the states after 5 steps, and the weights 5 steps later."""
    model, optimizer, schedule = resumable(fw)
    train(fw, model, optimizer, 5, schedule)
    states = [
        {key: value if isinstance(value, dict) else value.numpy() for key, value in part.state_dict().items()}
        for part in (model, optimizer)
    ]
    return states, train(fw, model, optimizer, 5, schedule)


LOGITS = values(5, 4)
LABELS = np.array([0, 3, 1, 1, 2])
CUBE = values(2, 3, 4)
PROBABILITIES = np.random.default_rng(3).dirichlet(np.ones(4), 5)


def cross_entropy_case(logits, labels, weight=None, **options):
    def loss(fw, x):
        weights = None if weight is None else fw.to_tensor(weight)
        return fw.nn.functional.cross_entropy(x, fw.to_tensor(labels), weights, **options)

    return function_case(loss, logits)


# Rates and decays are powers of two, because Paddle rounds them to float32.
CASES = {
    "linear": layer_case(lambda nn: nn.Linear(4, 2), CUBE),
    "linear-no-bias": layer_case(lambda nn: nn.Linear(4, 2, bias_attr=False), LOGITS),
    "embedding": layer_case(lambda nn: nn.Embedding(4, 3), integers(4, 2, 5)),
    "embedding-padding": layer_case(lambda nn: nn.Embedding(4, 3, padding_idx=-1), integers(4, 2, 5)),
    "layer-norm": layer_case(lambda nn: nn.LayerNorm(4), CUBE),
    "layer-norm-two-axes": layer_case(lambda nn: nn.LayerNorm([3, 4], 2**-11), CUBE),
    "batch-norm": layer_case(lambda nn: nn.BatchNorm1D(4), LOGITS),
    "batch-norm-ncl": layer_case(lambda nn: nn.BatchNorm1D(3, momentum=0.75), CUBE),
    "batch-norm-nlc": layer_case(lambda nn: nn.BatchNorm1D(4, data_format="NLC"), CUBE),
    "relu": layer_case(lambda nn: nn.ReLU(), CUBE),
    "gelu": layer_case(lambda nn: nn.GELU(), 3 * CUBE),
    "gelu-tanh": layer_case(lambda nn: nn.GELU(True), 3 * CUBE),
    "named-sequential": layer_case(lambda nn: nn.Sequential(("a", nn.Linear(4, 2)), ("b", nn.Tanh())), CUBE),
    "mse": layer_case(lambda nn: nn.MSELoss("sum"), LOGITS, PROBABILITIES),
    "cross-entropy-layer": layer_case(lambda nn: nn.CrossEntropyLoss(), LOGITS, LABELS),
    "cross-entropy-column": cross_entropy_case(LOGITS, LABELS[:, None], reduction="none"),
    "cross-entropy-flat": cross_entropy_case(LOGITS, LABELS, reduction="none"),
    "cross-entropy-ignored": cross_entropy_case(LOGITS, LABELS, ignore_index=1),
    "cross-entropy-weights": cross_entropy_case(LOGITS, LABELS, PROBABILITIES[0], ignore_index=3),
    "cross-entropy-axis": cross_entropy_case(CUBE, integers(3, 2, 4), axis=1, reduction="sum"),
    "cross-entropy-soft": cross_entropy_case(LOGITS, PROBABILITIES, soft_label=True, reduction="none"),
    "cross-entropy-smoothed": cross_entropy_case(LOGITS, LABELS, label_smoothing=0.25),
    "softmax": function_case(lambda fw, x: fw.nn.functional.softmax(x, 1), CUBE),
    "sigmoid": function_case(lambda fw, x: fw.nn.functional.sigmoid(x), CUBE),
    "reshape": function_case(lambda fw, x: x.reshape([0, -1]).unsqueeze([0, 3]).squeeze(0), CUBE),
    "split": function_case(lambda fw, x: fw.concat(fw.split(x, [1, -1], axis=2)[::-1], axis=-1), CUBE),
    "stack": function_case(lambda fw, x: fw.stack([x, fw.tril(x)], axis=-1).flatten(1, 2), CUBE),
    "matmul": function_case(lambda fw, x, y: fw.matmul(x, y, transpose_y=True), CUBE, LOGITS),
    "sgd": optimizer_case(lambda fw, m: fw.optimizer.SGD(0.125, m.parameters(), weight_decay=0.25)),
    "sgd-clipped": optimizer_case(
        lambda fw, m: fw.optimizer.SGD(0.125, m.parameters(), grad_clip=fw.nn.ClipGradByGlobalNorm(0.5))
    ),
    "sgd-groups": optimizer_case(
        lambda fw, m: fw.optimizer.SGD(0.125, groups(m, learning_rate=0.5, weight_decay=0.25))
    ),
    "adam": optimizer_case(lambda fw, m: fw.optimizer.Adam(0.125, 0.5, 0.75, 2**-6, m.parameters(), 0.25)),
    "adam-groups": optimizer_case(
        lambda fw, m: fw.optimizer.Adam(0.125, parameters=groups(m, learning_rate=0.5, weight_decay=0.25))
    ),
    "adamw": optimizer_case(lambda fw, m: fw.optimizer.AdamW(0.125, parameters=m.parameters())),
    "adamw-chosen": optimizer_case(
        lambda fw, m: fw.optimizer.AdamW(
            0.125,
            parameters=m.parameters(),
            weight_decay=0.25,
            apply_decay_param_fun=lambda n: ".b_" not in n,
        )
    ),
    "step-decay": schedule_case(lambda lr: lr.StepDecay(0.5, 3, 0.7)),
    "step-decay-late": schedule_case(lambda lr: lr.StepDecay(0.5, 3, 0.7, last_epoch=4)),
    "multi-step-decay": schedule_case(lambda lr: lr.MultiStepDecay(0.5, [2, 7, 8])),
    "exponential-decay": schedule_case(lambda lr: lr.ExponentialDecay(0.5, 0.9)),
    "cosine": schedule_case(lambda lr: lr.CosineAnnealingDecay(0.5, 10, 0.1)),
    "lambda-decay": schedule_case(lambda lr: lr.LambdaDecay(0.5, lambda epoch: 1 / (1 + epoch))),
    "noam": schedule_case(lambda lr: lr.NoamDecay(64, 6, 2.0)),
    "warmup": schedule_case(lambda lr: lr.LinearWarmup(0.4, 5, 0.1, 0.5)),
    "warmup-cosine": schedule_case(lambda lr: lr.LinearWarmup(lr.CosineAnnealingDecay(0.5, 9), 5, 0.0, 0.5)),
}

if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    results = {name: case(paddle) for name, case in CASES.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps({**results, "interrupted": interrupted(paddle)}))
