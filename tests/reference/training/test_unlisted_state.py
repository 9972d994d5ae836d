"""A resume also brings back what the run changed outside the listed models and optimizers."""

import copy

import pytest

import trainref
from reference.training.toy_job import bits, make_trainer
from trainref import nn
from trainref.optimizer import SGD, Adam
from trainref.training import Extension, Snapshot, StandardUpdater, Trainer


def values(*layers):
    return [tensor.numpy().tobytes() for layer in layers for tensor in layer.state_dict().values()]


class Adversarial(StandardUpdater):
    """It lists neither its critic, nor that one's optimizer, nor its teacher."""

    def __init__(self):
        trainref.seed(0)
        model, self.critic, self.teacher = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 2)
        self.more_optimizers = [Adam(0.1, parameters=self.critic.parameters())]
        super().__init__(model, Adam(0.1, parameters=model.parameters()), [trainref.randn([4, 2])])

    def update_core(self, batch):
        (self.critic(self.model(batch) - self.teacher(batch).detach()) ** 2).mean().backward()
        for optimizer in [self.optimizer, *self.more_optimizers]:
            optimizer.step()
            optimizer.clear_grad()


class Average(Extension):
    def initialize(self, trainer):
        self.average = copy.deepcopy(trainer.updater.model)

    def __call__(self, trainer):
        for mean, latest in zip(self.average.parameters(), trainer.updater.model.parameters(), strict=True):
            mean.set_value((mean + latest).detach() / 2)


def test_models_and_optimizers_of_the_updater_and_its_extensions(tmp_path):
    def run(out, steps):
        updater, average = Adversarial(), Average()
        Trainer(updater, (steps, "iteration"), out, [average, Snapshot()]).run()
        return values(updater.model, updater.critic, average.average)

    run(tmp_path / "a", 2)
    run(tmp_path / "a", 2)
    run(tmp_path / "a", 3)
    assert run(tmp_path / "a", 6) == run(tmp_path / "b", 6)
    tensors = trainref.load(tmp_path / "a/checkpoints/snapshot_iter_6.pdz")["trainer"]["unlisted"]["tensors"]
    assert [name for name in tensors if "teacher" in name] == []


def test_a_parameter_that_only_the_optimizer_knows(tmp_path):
    def run(out, steps):
        trainref.seed(0)
        model, scale = nn.Linear(1, 1), nn.Parameter([2.0])
        updater = StandardUpdater(model, SGD(0.1, parameters=[*model.parameters(), scale]), [None])

        def step(_):
            ((model(trainref.ones([1, 1])) * scale - 1) ** 2).sum().backward()
            updater.optimizer.step()
            updater.optimizer.clear_grad()

        updater.update_core = step
        Trainer(updater, (steps, "iteration"), out, [Snapshot()]).run()
        return values(model), scale.tolist()

    run(tmp_path / "a", 2)
    assert run(tmp_path / "a", 4) == run(tmp_path / "b", 4)


@pytest.mark.parametrize("stops", [[3], [1, 2, 4]])
def test_layers_that_the_run_froze_or_thawed(tmp_path, stops):
    def run(out, steps):
        trainer = make_trainer(out, steps)
        model = trainer.updater.model
        model[0].weight.stop_gradient = True

        def swap(trainer):
            if trainer.updater.state.iteration == 2:
                model[0].weight.stop_gradient, model[3].weight.stop_gradient = False, True
                model[1].eval()

        trainer.extend(swap)
        trainer.run()
        return bits(trainer)

    for stop in stops:
        run(tmp_path / "a", stop)
    assert run(tmp_path / "a", 6) == run(tmp_path / "b", 6)


def test_a_layer_that_the_script_freezes_between_two_starts_stays_frozen(tmp_path):
    make_trainer(tmp_path, 2).run()
    trainer = make_trainer(tmp_path, 4)
    trainer.updater.model[0].weight.stop_gradient = True
    trainer.run()
    assert trainer.updater.model[0].weight.stop_gradient
