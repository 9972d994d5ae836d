"""The agent that watches the steps must not change what a job does."""

import pytest

from auditing import JOBS
from stepping import forks, loop

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with forks(tmp_path_factory.mktemp("watched")) as started:
        yield started


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with forks(tmp_path_factory.mktemp("alone"), with_agent=False) as started:
        yield started


DROPOUT = "model.append(nn.Dropout(0.5))\n"
# Each fails by itself if the agent gets in its way.
SCRIPTS = {
    "every kind of state": JOBS / "state_job.py",
    "pickles and copies": loop(
        "import pickle\nscheduler = lr_scheduler.StepLR(optimizer, 2)",
        end="copies = copy.deepcopy((model, optimizer, scheduler))\n"
        "model, optimizer, scheduler = pickle.loads(pickle.dumps(copies))",
    ),
    "one graph, compiled once": loop(
        DROPOUT
        + """
graphs = []
backend = lambda graph, _: graphs.append(graph) or graph
loss = torch.compile(lambda x: model(x).square().mean(), fullgraph=True, backend=backend)
""",
        body="optimizer.zero_grad()\nloss(inputs[step]).backward()\noptimizer.step()",
        end="assert len(graphs) == 1",
    ),
    "a compiled step with graph breaks": loop(
        DROPOUT
        + """
graphs = []
def whole(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
whole = torch.compile(whole, backend=lambda graph, _: graphs.append(graph) or graph)
""",
        body="whole(inputs[step])\noptimizer.step()",
        end="model[2].bias.data += len(graphs)",
    ),
    "a module compiled in place": loop(
        """
        class Net(nn.Sequential):
            def forward(self, x):
                return self[2](self[1](self[0](x)))
        model = Net(*model)
        model.compile(backend="eager", fullgraph=True)
        """
    ),
    "traced, scripted and transformed": loop(
        end="""
        if step == 1:
            part = model[0]
            assert "item" not in str(torch.jit.trace(part, inputs[0]).graph)
            torch.jit.script(part)(inputs[0])
            assert len(torch.fx.symbolic_trace(model).graph.nodes) == 5
            torch.func.vmap(torch.func.grad(lambda x: part(x).sum()))(inputs[0])
        """
    ),
    "recomputed activations": loop(
        DROPOUT + "from torch.utils.checkpoint import checkpoint as recompute",
        body="recompute(model, inputs[step].clone().requires_grad_(), use_reentrant=True).sum().backward()\n"
        "optimizer.step()",
    ),
    "lazy and sparse layers": loop(
        """
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        """,
        body="train(torch.randint(9, (8,)))",
    ),
    "objects die when they are let go": loop(
        """
        import gc, weakref
        gc.disable()
        def step_with_locals(x):
            batch, spare = x.clone(), nn.Linear(2, 2)
            dead = weakref.ref(batch), weakref.ref(spare), weakref.ref(torch.amp.GradScaler("cpu"))
            spare(torch.ones(2))
            train(batch)
            del batch, spare
            assert [each() for each in dead] == [None] * 3
        """,
        body="step_with_locals(inputs[step])",
    ),
    "locals() stays as it was": loop(
        """
        def step_with_config(rate):
            config = locals()
            train(inputs[0])
            assert list(config) == ["rate"]
        """,
        body="step_with_config(1)",
    ),
    "none of the job's code is run": loop(
        """
        import os
        class Trap(dict):
            def trap(self, *_):
                os._exit(3)
            __getattr__ = __iter__ = __len__ = __eq__ = __repr__ = items = state_dict = trap
            __class__ = property(trap)
        trap = Trap(a=torch.ones(8, 4))
        """
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_result_is_the_same_bit_for_bit(watched, alone, name):
    run = watched.run(SCRIPTS[name])
    assert run.result == alone.run(SCRIPTS[name]).result
    steps = [each.data for each in run.events if each.kind == "step"]
    assert len(steps) == 12
    assert all(each.get("state") for each in steps)


def test_a_long_run_reports_every_step_and_few_fingerprints(watched):
    run = watched.run(loop(steps=1005, every=1000))
    detailed = ["state" in each.data for each in run.events if each.kind == "step"]
    assert len(detailed) == 1005
    assert detailed[:20] == [True] * 20
    assert detailed[500:] == [False] * 500 + [True] * 2 + [False] * 3


def test_a_step_inside_a_step_counts_once(watched):
    wrapper = """
    class Careful(torch.optim.Adam):
        def step(self):
            super().step()
    optimizer = Careful(model.parameters())
    """
    assert sum(each.kind == "step" for each in watched.run(loop(wrapper)).events) == 12


def test_what_a_signal_handler_raises_inside_the_agent_reaches_the_job(watched):
    before = """
    import signal
    def stop(*_):
        raise InterruptedError
    def signal_inside_the_agent(frame, event, _):
        if event == "call" and frame.f_code.co_name == "before_step":
            signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, stop)
    sys.setprofile(signal_inside_the_agent)
    try:
        train(inputs[0])
    except InterruptedError:
        pass
    else:
        sys.exit("the agent swallowed it")
    """
    assert sum(each.kind == "step" for each in watched.run(loop(before)).events) == 12
