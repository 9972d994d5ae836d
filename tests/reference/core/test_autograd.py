"""What a backward pass promises beyond correct rules."""

import threading
import weakref

import numpy as np
import pytest

import trainref


def leaf(*values):
    return trainref.to_tensor(list(values), stop_gradient=False)


def test_a_graph_may_be_deeper_than_the_recursion_limit():
    x = y = leaf(1.0)
    for _ in range(5000):
        y = y + x
    y.backward()
    assert x.grad.item() == 5001


def test_a_node_with_many_paths_to_it_runs_once():
    x = y = leaf(1.0)
    for _ in range(60):
        y = y + y
    y.backward()
    assert x.grad.item() == 2.0**60


def test_backward_frees_the_graph():
    hidden = leaf(1.0).exp()
    memory = weakref.ref(hidden.array)
    loss = hidden.sum()
    del hidden
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_second_backward_is_refused_and_changes_no_gradient():
    x, y = leaf(1.0), leaf(2.0)
    shared = x * 3
    shared.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        (shared * y).backward()
    assert (x.grad.item(), y.grad) == (3, None)


def test_a_retained_graph_accumulates_without_changing_a_gradient_already_read():
    x = leaf(2.0)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    first = x.grad
    loss.backward()
    assert (first.item(), x.grad.item()) == (4, 8)


def test_gradients_share_no_memory():
    x, y, seed = leaf(1.0), leaf(1.0), trainref.ones([1])
    (x + y).backward(seed)
    x.grad.fill_(5)
    assert y.grad.item() == seed.item() == 1


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.detach(), lambda x: x.detach()[:1]])
def test_a_change_in_place_before_backward_is_refused(alias):
    x = leaf(1.0, 2.0)
    loss = (x * x).sum()
    alias(x).fill_(0)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_step_before_backward_is_refused():
    x = leaf(1.0)
    first, second = x * x, x * x
    trainref.optimizer.SGD(0.1, [x]).minimize(first)
    with pytest.raises(RuntimeError, match="changed in place"):
        second.backward()


def test_a_write_that_would_lose_a_gradient_is_refused():
    with pytest.raises(RuntimeError, match="lose a gradient"):
        trainref.zeros([2])[:1] = leaf(1.0)
    with pytest.raises(RuntimeError, match="lose a gradient"):
        (leaf(1.0) * 2).fill_(0)


def test_no_gradient_flows_through_what_was_stopped_at_the_forward_pass():
    x, frozen = leaf(2.0), leaf(3.0)
    frozen.stop_gradient = True
    loss = x * x.detach() * frozen
    frozen.stop_gradient = False
    loss.backward()
    assert (x.grad.item(), frozen.grad) == (6, None)


def test_a_gradient_has_its_leafs_dtype():
    x = leaf(2.0)
    (x * np.array([3.0])).backward()
    assert x.grad.dtype == "float32"


def test_no_grad_nests_decorates_and_survives_an_error():
    @trainref.no_grad()
    def doubled(x):
        return x * 2

    with pytest.raises(KeyError), trainref.no_grad():
        doubled(leaf(1.0))
        assert not trainref.is_grad_enabled()
        raise KeyError
    assert trainref.is_grad_enabled()
    with pytest.raises(RuntimeError, match="nothing to differentiate"):
        doubled(leaf(1.0)).backward()


def test_no_grad_refuses_a_generator_that_it_could_not_cover():
    with pytest.raises(TypeError, match="generator"):
        trainref.no_grad()(lambda: (yield))


def test_no_grad_is_per_thread():
    results = []
    with trainref.no_grad():
        thread = threading.Thread(target=lambda: results.append(leaf(1.0) * 2))
        thread.start()
        thread.join()
    assert not results[0].stop_gradient
