"""One training problem, an MLP with Adam on a batch of 64, for the reference and for PyTorch."""

import numpy as np

import trainref


def problem(hidden, data_seed=0):
    """The first weights, the inputs and the labels."""
    random, data = np.random.default_rng(0), np.random.default_rng([1, data_seed])
    shapes = [(784, hidden), (hidden,), (hidden, 10), (10,)]
    weights = [random.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
    return weights, data.random((64, 784), np.float32), data.integers(0, 10, 64)


def repeated(step, *batch):
    """A function that takes so many steps and returns the last loss."""

    def steps(count):
        for _ in range(count):
            loss = step(*batch)
        return loss.detach()

    return steps


def reference_steps(weights, inputs, labels, wrap=lambda model, optimizer: model, api=trainref, graph=False):
    """`api` may be Paddle too."""
    model = api.nn.Sequential(
        api.nn.Linear(*weights[0].shape), api.nn.ReLU(), api.nn.Linear(*weights[2].shape)
    )
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.set_value(values)
    optimizer = api.optimizer.Adam(parameters=model.parameters())
    model = wrap(model, optimizer)
    inputs, labels = api.to_tensor(inputs), api.to_tensor(labels)

    def step(inputs, labels):
        loss = api.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return repeated(api.jit.to_static(step) if graph else step, inputs, labels)


def torch_model(weights):
    import torch

    layers = [torch.nn.Linear(*weights[0].shape), torch.nn.ReLU(), torch.nn.Linear(*weights[2].shape)]
    model = torch.nn.Sequential(*layers)
    with torch.no_grad():
        for parameter, values in zip(model.parameters(), weights, strict=True):
            parameter.copy_(torch.from_numpy(values.T))
    return model


def torch_steps(model, inputs, labels, compiled=False):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    device = next(model.parameters()).device
    inputs, labels = torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device)

    def loss_of(inputs, labels):
        return torch.nn.functional.cross_entropy(model(inputs), labels)

    loss_of = torch.compile(loss_of) if compiled else loss_of

    def step(inputs, labels):
        loss = loss_of(inputs, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return repeated(step, inputs, labels)
