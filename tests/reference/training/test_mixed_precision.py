"""The updater's mixed precision, and what snapshots keep of it."""

import shutil

import numpy as np
import pytest

import trainref
from reference.training.amp_job import data, finish, make_trainer, new_scaler
from trainref.amp import GradScaler, auto_cast, decorate
from trainref.io import DataLoader
from trainref.training import Evaluator, Extension, StandardUpdater

pytestmark = pytest.mark.filterwarnings("error")


def mixed(out, steps, **options):
    return make_trainer(out, steps, **{"amp": "float16", "scaler": new_scaler()} | options)


def noting(trainer, name):
    values = []
    trainer.extend(lambda _: values.append(trainer.observation.get(name)))
    return values


def scaled_step(updater, batch, scaler):
    with auto_cast():
        loss = updater.model(*batch)
    scaler.scale(loss).backward()
    scaler.step(updater.optimizer)
    scaler.update()
    updater.optimizer.clear_grad()


class Unaware(StandardUpdater):
    def update_core(self, batch):
        self.model(*batch).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()


class AsInPaddle(StandardUpdater):
    def update_core(self, batch):
        scaled_step(self, batch, self.scaler)


class OwnAccumulation(StandardUpdater):
    def update_core(self, batch):
        self.model(*batch).backward()
        if self.state.iteration % 2:
            self.optimizer.step()
            self.optimizer.clear_grad()


def test_float16_gets_a_scaler_and_bfloat16_needs_none(tmp_path):
    cases = [
        ({"amp": "float16"}, "float16", True),
        ({"amp": trainref.float16, "scaler": GradScaler(enable=False)}, "float16", False),
        ({"amp": "bfloat16"}, "bfloat16", False),
        ({"amp": auto_cast(custom_black_list=["matmul"])}, "float32", True),
        ({"amp": auto_cast(enable=False)}, "float32", False),
    ]
    for number, (options, dtype, is_scaled) in enumerate(cases):
        trainer = make_trainer(tmp_path / str(number), 1, **options)
        trainer.run()
        assert (trainer.updater.model.output_dtype.name, bool(trainer.updater.scaler)) == (dtype, is_scaled)
    with pytest.raises(ValueError, match="found 'fp16'"):
        make_trainer(tmp_path, 1, amp="fp16")
    with pytest.raises(TypeError, match=r"scaler must be an amp\.GradScaler"):
        make_trainer(tmp_path, 1, scaler=1024)


@pytest.mark.parametrize(
    "options", [{}, {"graph": True}, {"accumulate": 1}, {"updater": Unaware}, {"updater": AsInPaddle}]
)
def test_the_updater_gives_the_bits_of_a_handwritten_step(tmp_path, options):
    by_hand = make_trainer(tmp_path / "by hand", 8, AsInPaddle)
    by_hand.updater.scaler = new_scaler()
    trainer = mixed(tmp_path / "updater", 8, **options)
    scales, overflows = noting(trainer, "loss_scale"), noting(trainer, "overflow")
    assert finish(trainer) == finish(by_hand)
    assert overflows == [0, 1, 0, 1, 0, 0, 0, 1]
    assert scales == [1024, 1024, 512, 512, 256, 256, 512, 512]


def test_one_batchs_overflow_skips_the_accumulated_step(tmp_path):
    trainer, powers = mixed(tmp_path, 3, accumulate=2), []
    overflows = noting(trainer, "overflow")
    state = trainer.updater.optimizer.state_dict
    trainer.extend(lambda _: powers.append(state()["parameters"].popitem()[1].get("beta1_power")))
    trainer.run()
    assert (overflows, powers) == ([1, 1, 0], [None, None, pytest.approx(0.81)])


def test_clipping_by_value_in_update_core_hides_no_overflow(tmp_path):
    trainer = mixed(tmp_path, 1)
    updater, overflows = trainer.updater, noting(trainer, "overflow")
    bias = updater.model.layers[3].bias

    def update_core(batch):
        (bias.astype("float16") * 1000).sum().backward()
        bias.grad = bias.grad.clip(-1, 1)
        updater.optimizer.step()

    updater.update_core = update_core
    trainer.run()
    assert (overflows, bias.item()) == ([1], 0)


def test_update_core_sees_unscaled_gradients(tmp_path):
    trainers = [mixed(tmp_path / "a", 1, updater=OwnAccumulation), make_trainer(tmp_path, 1, OwnAccumulation)]
    for trainer in trainers:
        trainer.run()
    found, expected = (trainer.updater.model.layers[3].weight.grad for trainer in trainers)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("cut", range(1, 7))
@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({}, "O1"),
        ({"accumulate": 2, "graph": True, "snapshot": {"background": True}}, "O1"),
        ({"updater": OwnAccumulation}, "O1"),
        ({"updater": OwnAccumulation}, "O2"),
    ],
)
def test_a_resumed_run_has_the_same_bits_and_scale(tmp_path, options, level, cut):
    def run(folder, steps):
        trainer = mixed(tmp_path / folder, steps, every=100, **options)
        decorate(trainer.updater.model, trainer.updater.optimizer, level)
        return finish(trainer), trainer.updater.scaler.state_dict()

    run("cut", cut)
    assert run("cut", 8) == run("straight", 8)


def test_a_snapshot_on_error_has_the_scale_from_before_the_failed_step(tmp_path):
    class Failing(Unaware):
        def update_core(self, batch):
            super().update_core(batch)
            assert self.state.iteration != 3, "planned"

    with pytest.raises(AssertionError, match="planned"):
        mixed(tmp_path / "cut", 8, updater=Failing, every=100, snapshot={"snapshot_on_error": True}).run()
    resumed = mixed(tmp_path / "cut", 8)
    scales = noting(resumed, "loss_scale")
    assert finish(resumed) == finish(mixed(tmp_path / "straight", 8))
    assert scales == [512, 256, 256, 512, 512]


SCALER = None


class WithGlobal(StandardUpdater):
    def update_core(self, batch):
        scaled_step(self, batch, SCALER)


@pytest.mark.parametrize("holder", ["attribute", "closure", "global"])
def test_a_scaler_that_the_script_holds_is_resumed(tmp_path, monkeypatch, holder):
    def run(folder, steps):
        trainer = make_trainer(tmp_path / folder, steps, WithGlobal if holder == "global" else AsInPaddle)
        updater, scaler = trainer.updater, new_scaler()
        if holder == "attribute":
            updater.scaler = scaler
        elif holder == "closure":
            updater.update_core = lambda batch: scaled_step(updater, batch, scaler)
        else:
            monkeypatch.setitem(globals(), "SCALER", scaler)
        return finish(trainer), scaler.state_dict()

    run("cut", 5)
    assert run("cut", 8) == run("straight", 8)


def test_a_scaler_that_a_resume_could_not_load_is_warned_about(tmp_path):
    class Late(AsInPaddle):
        def update_core(self, batch):
            self.scaler = self.scaler or new_scaler()
            super().update_core(batch)

    class Saving(Extension):
        def __call__(self, trainer):
            self.scaler = trainer.updater.scaler

        def state_dict(self):
            return self.scaler.state_dict()

        def set_state_dict(self, state):
            raise AssertionError("no run here resumes")

    with pytest.warns(UserWarning, match="GradScaler that snapshots cannot reach") as caught:
        make_trainer(tmp_path / "lost", 3, Late).run()
    assert len(caught) == 1
    trainer = make_trainer(tmp_path / "saved by the script", 3, Late)
    trainer.extend(Saving())
    trainer.run()


@pytest.mark.parametrize("options", [{"amp": "float16"}, {"accumulate": 2}])
def test_a_scaler_that_the_updater_would_work_against_is_refused(tmp_path, options):
    trainer, scaler = make_trainer(tmp_path, 1, **options), new_scaler()
    trainer.updater.update_core = lambda batch: scaler.scale(trainer.updater.model(*batch)).backward()
    with pytest.raises(RuntimeError, match=r"StandardUpdater\(..., scaler=scaler\)"):
        trainer.run()
    scaler.step(trainer.updater.optimizer)
    scaler.update()


def test_a_restart_may_switch_mixed_precision_or_change_the_scalers_arguments(tmp_path, caplog):
    make_trainer(tmp_path / "on", 1).run()
    mixed(tmp_path / "on", 2).run()
    assert "no loss scale, so it starts at 1024" in caplog.text

    def scales(**arguments):
        shutil.copytree(tmp_path / "on", folder := tmp_path / str(arguments))
        trainer = mixed(folder, 4, scaler=new_scaler(**arguments))
        values = noting(trainer, "loss_scale")
        trainer.run()
        return values

    assert scales(init_loss_scaling=4) == [512, 512]
    assert scales(incr_every_n_steps=1) == [512, 1024]
    assert scales(init_loss_scaling=4, use_dynamic_loss_scaling=False) == [4, 4]
    make_trainer(tmp_path / "on", 3, amp="bfloat16").run()
    assert "does not scale the loss" in caplog.text


def test_a_forward_overflow_is_a_skipped_step_and_no_divergence(tmp_path):
    class Loud(Unaware):
        def update_core(self, batch):
            super().update_core([batch[0] * (1e6 if self.state.iteration == 0 else 1), batch[1]])

    trainer = mixed(tmp_path, 3, updater=Loud)
    overflows = noting(trainer, "overflow")
    trainer.run()
    assert overflows == [1, 1, 0]


def test_an_evaluator_has_the_updaters_precision(tmp_path):
    trainer = mixed(tmp_path, 1)
    model = decorate(trainer.updater.model, level="O2")
    trainer.extend(Evaluator(model, DataLoader(data(()), batch_size=8)), trigger=(1, "iteration"))
    trainer.run()
    assert model.output_dtype == "float16"
    assert 0 < trainer.observation["eval/loss"] < 2
