"""A captured function with `backward()` and `step()` in it trains to eager's bits."""

import gc
import logging
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
import trainref.nn.functional as F
from reference.jit.plans import bits, compiler, counting, on_cpu
from trainref import amp, jit, nn, static, to_tensor
from trainref.jit import CaptureError, to_static
from trainref.optimizer import SGD, Adam, AdamW
from trainref.optimizer.lr import ExponentialDecay, LambdaDecay, LinearWarmup, LRScheduler
from trainref.training import StandardUpdater, report
from trainref.training.reporter import collecting


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.shared = nn.Linear(3, 6), nn.BatchNorm1D(6), nn.Linear(6, 6)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        x = F.dropout(F.relu(self.norm(self.first(x))), 0.2)
        return self.shared(self.shared(x).tanh()) @ self.first.weight.T


class Job:
    def __init__(self, kind=Adam, decay=0.0, clip=None, dtype=None, has_groups=False):
        trainref.seed(0)
        self.model, self.schedule = Model(), ExponentialDecay(0.05, 0.9)
        weights = self.model.parameters()
        groups = (
            [{"params": weights[:2], "learning_rate": 0.5}, {"params": weights[2:]}]
            if has_groups
            else weights
        )
        self.optimizer = kind(self.schedule, parameters=groups, weight_decay=decay, grad_clip=clip)
        self.casts = amp.auto_cast(dtype is not None, dtype=dtype or "float16")
        self.scaler = amp.GradScaler(init_loss_scaling=2.0**18, incr_every_n_steps=2)
        self.kept = []

    def loss(self, x, labels):
        with self.casts:
            logits = self.model(x)
            return F.cross_entropy(logits, labels), logits

    def batch(self, rows=5):
        return trainref.randn([rows, 3]), trainref.randint(3, shape=[rows])

    def state(self):
        slots = self.optimizer.state_dict()["parameters"].values()
        moments = [each[name] for each in slots for name in ("moment1", "moment2") if name in each]
        tensors = [
            *self.model.state_dict().values(),
            *(each.grad for each in self.model.parameters()),
            *moments,
        ]
        return bits(*tensors), self.optimizer.get_lr(), self.scaler.get_scale(), trainref.get_rng_state()


def usual(job, x, labels):
    loss, _ = job.loss(x, labels)
    loss.backward()
    job.optimizer.step()
    job.optimizer.clear_grad()
    job.schedule.step()
    return [loss]


def clears_first(job, x, labels):
    job.model.clear_gradients()
    loss, logits = job.loss(x, labels)
    job.optimizer.minimize(loss)
    return [loss, logits]


def zeroes_in_between(job, x, labels):
    loss, logits = job.loss(x, labels)
    job.optimizer.clear_grad(set_to_zero=True)
    loss.backward()
    job.optimizer.step()
    return [(logits.argmax(1) == labels).astype("float32").mean()]


def reads_new_weights(job, x, labels):
    (loss,) = usual(job, x, labels)
    job.kept.append(loss.detach())
    with trainref.no_grad():
        job.model.unused.bias[...] = job.model.first.bias[:1] * loss
    return [job.model.first.weight * 1, job.loss(x, labels)[0]]


def only_accumulates(job, x, labels):
    loss, _ = job.loss(x, labels)
    (loss / 2).backward()
    return [loss]


def scales(job, x, labels):
    loss, _ = job.loss(x, labels)
    job.scaler.scale(loss).backward()
    job.scaler.step(job.optimizer)
    job.scaler.update()
    job.optimizer.clear_grad()
    return [loss]


def freeze(job):
    job.model.shared.weight.trainable = not job.model.shared.weight.trainable


def replace_layer(job):
    job.model.shared = nn.Linear(6, 6)


def load_state(job):
    job.model.set_state_dict({key: value * 0.5 for key, value in job.model.state_dict().items()})
    job.optimizer.set_state_dict(job.optimizer.state_dict())


def leave_gradient(job):
    job.model.unused.weight.grad = trainref.ones([1, 1])


def switch_mode(job):
    job.model.eval() if job.model.training else job.model.train()


def move_weights(job):
    job.model.to(dtype="float64").to(dtype="float32")


STEPS = [usual, usual, clears_first, zeroes_in_between, reads_new_weights, only_accumulates, scales]
EVENTS = [
    *(freeze, replace_layer, load_state, leave_gradient, switch_mode, move_weights),
    lambda job: only_accumulates(job, *job.batch()),
    lambda job: job.optimizer.step(),
    "other shape",
]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    step=st.sampled_from(STEPS),
    options=st.fixed_dictionaries({
        "kind": st.sampled_from([SGD, Adam, AdamW]),
        "decay": st.sampled_from([0.0, 0.1]),
        "clip": st.sampled_from([None, nn.ClipGradByGlobalNorm(0.3)]),
        "dtype": st.sampled_from([None, None, "float16", "bfloat16"]),
        "has_groups": st.booleans(),
    }),
    events=st.dictionaries(st.integers(3, 7), st.sampled_from(EVENTS), max_size=2),
    has_compiler=st.booleans(),
)  # fmt: skip
def test_any_job_gives_eagers_bits(step, options, events, has_compiler):
    def outcome(function):
        job, held, states = Job(**options), [], []
        for number in range(10):
            if callable(event := events.get(number)):
                event(job)
            held += function(job, *job.batch(4 if event == "other shape" else 5))
            held += [each.grad for each in job.model.parameters()]
            states.append(job.state())
        flags = [each.stop_gradient for each in held if each is not None]
        return states, bits(*held, *job.kept), flags

    with np.errstate(all="ignore"):
        expected = outcome(step)
        with compiler(has_compiler), counting("forward") as planned:
            assert outcome(to_static(step)) == expected
    assert len(planned) >= on_cpu(1)


def trained(step, calls=6, **options):
    job = Job(**options)
    return [(bits(*step(job, *job.batch())), job.state()) for _ in range(calls)]


@pytest.mark.parametrize("step", [usual, clears_first])
def test_the_update_reads_the_plans_gradients(step):
    with counting("compute_totals") as updates:
        assert trained(to_static(step)) == trained(step)
    assert len(updates) == on_cpu(4)


def test_a_clip_of_the_users_gets_gradients_that_it_may_keep():
    def outcome(step):
        kept = []
        trained(step, clip=lambda pairs: (kept.extend(gradient for _, gradient in pairs), pairs)[1])
        return bits(*kept)

    assert outcome(to_static(usual)) == outcome(usual)


def test_an_error_in_the_middle_leaves_what_eager_mode_leaves():
    def outcome(step):
        job, states = Job(), []
        for number in range(9):
            x, labels = job.batch()
            if number == 4:
                with pytest.raises(ValueError, match="out of range"):
                    step(job, x, labels + 3)[0].item()
            elif number == 6:
                with (
                    mock.patch.object(Adam, "_scalars", side_effect=KeyboardInterrupt),
                    pytest.raises(KeyboardInterrupt),
                ):
                    step(job, x, labels)
            else:
                step(job, x, labels)
            states.append(job.state())
        return states

    assert outcome(to_static(usual)) == outcome(usual)


def test_the_returned_loss_has_been_through_backward():
    job, step = Job(), to_static(clears_first)
    for _ in range(5):
        loss, _ = step(job, *job.batch())
        with pytest.raises(RuntimeError, match="already run"):
            loss.backward()
        job.optimizer.minimize(loss)


def clips_by_hand(job, x, labels):
    job.loss(x, labels)[0].backward()
    weight = job.model.first.weight
    weight.grad = weight.grad.clip(-0.01, 0.01)
    return usual_end(job)


def skips_missing_gradients(job, x, labels):
    job.loss(x, labels)[0].backward()
    norms = [each.grad.abs().sum() for each in job.model.parameters() if each.grad is not None]
    return norms + usual_end(job)


def returns_the_next_rate(job, x, labels):
    return [*usual(job, x, labels), to_tensor(job.optimizer.get_lr())]


def changes_the_clip_afterwards(job, x, labels):
    clip = job.optimizer._groups[0].options["grad_clip"]
    clip.clip_norm = 0.01
    losses = usual(job, x, labels)
    clip.clip_norm = 9.0
    return losses


def freezes_for_the_step(job, x, labels):
    job.loss(x, labels)[0].backward()
    job.model.first.weight.trainable = False
    job.optimizer.step()
    job.model.first.weight.trainable = True
    return []


def takes_two_passes(job, x, labels):
    losses = [job.loss(x * scale, labels)[0] for scale in (1, 2)]
    for loss in losses:
        loss.backward()
    return losses + usual_end(job)


def makes_its_optimizer(job, x, labels):
    Adam(parameters=job.model.parameters()).minimize(job.loss(x, labels)[0])
    return []


def usual_end(job):
    job.optimizer.step()
    job.optimizer.clear_grad()
    return []


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (clips_by_hand, "a use of Tensor.grad"),
        (skips_missing_gradients, "a use of Tensor.grad"),
        (returns_the_next_rate, "a use of LRScheduler.last_lr"),
        (changes_the_clip_afterwards, "clip_norm after backward()"),
        (freezes_for_the_step, "a change of stop_gradient"),
        (takes_two_passes, "a second backward()"),
        (makes_its_optimizer, "minimize() on a Adam that the code has made"),
    ],
)
def test_what_a_program_would_get_wrong_runs_eagerly(step, reason, caplog):
    with caplog.at_level(logging.WARNING):
        found = trained(to_static(step), clip=nn.ClipGradByGlobalNorm(1))
    assert found == trained(step, clip=nn.ClipGradByGlobalNorm(1))
    (warning,) = caplog.messages
    assert "runs eagerly" in warning and reason in warning


def schedule_that_counts(seen, weight):
    class Counting(LRScheduler):
        def get_lr(self):
            seen["calls"] += 1
            return 0.1

    schedule = LinearWarmup(Counting(), 0, 0.0, 0.1)
    seen["calls"] = 0
    return schedule.step


def lambda_that_counts(seen, weight):
    schedule = LambdaDecay(0.1, lambda epoch: seen.update(calls=epoch) or 1)
    return schedule.step


def clip_that_counts(seen, weight):
    def clip(pairs):
        seen["calls"] += 1
        return pairs

    optimizer = SGD(0.1, [weight], grad_clip=clip)
    return lambda: optimizer.minimize(weight.sum())


def optimizer_that_counts(seen, weight):
    class Counting(SGD):
        def step(self):
            seen["calls"] += 1
            super().step()

    optimizer = Counting(0.1, [weight])
    return lambda: optimizer.minimize(weight.sum())


def py_layer_that_counts(seen, weight):
    class Counting(trainref.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            seen["calls"] += 1
            return gradient

    return lambda: Counting.apply(weight).sum().backward()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (schedule_that_counts, "Counting.get_lr()"),
        (lambda_that_counts, "LambdaDecay.get_lr()"),
        (clip_that_counts, "a custom grad_clip"),
        (optimizer_that_counts, "Counting.step()"),
        (py_layer_that_counts, "Counting.backward()"),
    ],
)
def test_the_step_sees_what_the_users_code_in_a_call_has_changed(make, reason, caplog):
    seen = {"calls": 0}
    call = make(seen, nn.Parameter([1.0]))

    @to_static
    def step():
        call()
        return seen["calls"]

    assert [step() for _ in range(4)] == [1, 2, 3, 4]
    (warning,) = caplog.messages
    assert "runs eagerly" in warning and reason in warning


def test_a_step_may_switch_to_training_after_an_evaluation():
    def outcome(wrap):
        job, states = Job(), []
        step = wrap(lambda *batch: (job.model.train(), usual(job, *batch))[1])
        for number in range(8):
            states.append((bits(*step(*job.batch())), job.state(), job.model.training))
            if number == 4:
                job.model.eval()
        return states

    with counting("forward") as planned:
        assert outcome(to_static) == outcome(lambda step: step)
    assert len(planned) == on_cpu(5)


@pytest.mark.skipif(
    "config.getoption('device') == 'stand-in'", reason="the stand-in has a finalizer of its own"
)
def test_no_finalizer_in_a_step_could_swallow_a_ctrl_c():
    job, step, called = Job(), to_static(usual), set()
    for _ in range(3):
        step(job, *job.batch())
    batch = job.batch()
    gc.disable()  # other tests' garbage may have finalizers
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
    try:
        step(job, *batch)
    finally:
        sys.setprofile(None)
        gc.enable()
    assert "_apply" in called and "__del__" not in called


def test_a_plan_does_not_keep_its_last_batch():
    job, step = Job(), to_static(usual)
    for _ in range(4):
        x, labels = job.batch(2000)
        step(job, x, labels)
    array = weakref.ref(x.array)
    del x
    assert array() is None


def test_code_that_cannot_run_twice_is_refused():
    job = Job()
    batches = iter([job.batch()] * 2)
    with pytest.raises(
        CaptureError, match=r"Tensor\.grad .* cannot run again eagerly, since it has used batches"
    ):
        to_static(lambda: clips_by_hand(job, *next(batches)))()


def test_gradients_that_are_dropped_by_hand_are_dropped_in_each_call():
    def step(job, x, labels):
        for parameter in job.model.parameters():
            parameter.grad = None
        job.optimizer.minimize(job.loss(x, labels)[0])
        return []

    assert trained(to_static(step)) == trained(step)


def test_a_fixed_rate_may_be_set_in_the_step():
    def outcome(wrap):
        weight = nn.Parameter([1.0])
        optimizer = SGD(0.5, [weight])

        @wrap
        def step():
            optimizer.minimize(weight.square().sum())
            optimizer.set_lr(0.125)

        return [(step(), weight.item()) for _ in range(5)]

    assert outcome(to_static) == outcome(lambda step: step)


def test_a_step_is_neither_saved_nor_run_by_an_executor(tmp_path):
    class Trains(nn.Linear):
        def forward(self, x):
            super().forward(x).sum().backward()
            return x

    with pytest.raises(CaptureError, match=r"backward\(\) cannot be captured"):
        jit.save(Trains(1, 1), tmp_path / "model", [static.InputSpec([1, 1])])
    model = to_static(Trains(1, 1))
    model(trainref.ones([1, 1]))
    assert "function=backward)" in str(model.forward.main_program)
    with pytest.raises(ValueError, match=r"cannot run a program that calls backward\(\)"):
        static.Executor().run(model.forward.main_program, {"x": [[1]]})


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"amp": "float16"}])
def test_an_updaters_core_may_be_captured(options):
    class Losses(Model):
        def forward(self, x, labels):
            logits = super().forward(x)
            report("first", logits[0, 0])
            return {"main": F.cross_entropy(logits, labels), "size": logits.abs().mean()}

    def outcome(wrap):
        job, seen = Job(), []
        job.model = Losses()
        job.optimizer = Adam(0.1, parameters=job.model.parameters())
        updater = StandardUpdater(job.model, job.optimizer, [job.batch() for _ in range(4)], **options)
        updater.update_core = wrap(updater.update_core)
        for _ in range(6):
            with collecting() as observation:
                updater.update()
            seen.append(observation)
        return [{name: float(value) for name, value in each.items()} for each in seen], job.state()

    with counting("forward") as planned:
        assert outcome(to_static) == outcome(lambda core: core)
    assert len(planned) >= on_cpu(4)
