"""What the audit names as lost, and above all what it does not."""

import pytest

from auditing import JOBS
from stepping import forks, loop
from trainconform.audit.steps.progress import LostWork, lost_work

pytestmark = pytest.mark.torch
JOB = JOBS / "state_job.py"
TORCH, NUMPY = "PyTorch's global generator", "NumPy's global generator"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with forks(tmp_path_factory.mktemp("steps")) as started:
        yield started


def line_of(words):
    return next(at for at, line in enumerate(JOB.read_text().splitlines(), 1) if words in line)


@pytest.mark.sample
def test_a_lost_scale_is_named_with_its_variable_its_line_and_both_values(jobs):
    place = f"state_job.py:{line_of('GradScaler')}"
    assert jobs.restart(JOB, "--lose", "scaler").lost == {
        "scaler": f"after the restart at step 6, `scaler` (GradScaler, made at {place}) "
        "has scale 65536; the uninterrupted run had 524288\n"
        "it is not in the checkpoint: save scaler.state_dict(), and load it"
    }


@pytest.mark.parametrize(
    ("part", "name", "words"),
    [
        ("model", "model", "has other weights and buffers"),
        ("optimizer", "optimizer", "has no state; the uninterrupted run had step, exp_avg and exp_avg_sq"),
        ("scheduler", "scheduler", "has last_epoch 0; the uninterrupted run had 6"),
        ("swa", "swa", "save swa.state_dict()"),
        ("ema", "ema", "it is not in the checkpoint: save ema.state_dict()"),
        ("average", "average", "it is not in the checkpoint: save average.state_dict()"),
        ("shadow", "shadow", "it is not in the checkpoint: save shadow,"),
        ("torch", TORCH, "it is not in the checkpoint: save torch.get_rng_state()"),
        ("numpy", NUMPY, "it is not in the checkpoint: save numpy.random.get_state()"),
        ("shuffler", "shuffler", "it is not in the checkpoint: save shuffler.get_state()"),
        ("noise", "noise", "it is not in the checkpoint: save noise.bit_generator.state"),
    ],
)
def test_only_what_is_lost_is_named(jobs, part, name, words):
    lost = jobs.restart(JOB, "--lose", part).lost
    assert list(lost) == [name]
    assert words in lost[name]


@pytest.mark.parametrize("part", ["optimizer", "scheduler", "scaler", "ema", "torch", "numpy", "noise"])
def test_state_that_is_saved_but_not_loaded(jobs, part):
    [text] = jobs.restart(JOB, "--unloaded", part).lost.values()
    assert "it is in the checkpoint: load it" in text


def test_all_that_is_lost_is_named_at_once(jobs):
    parts = ["optimizer", "scheduler", "scaler", "swa", "ema", "average", "shadow", "noise"]
    assert set(jobs.restart(JOB, "--lose", *parts, "torch", "numpy").lost) == {*parts, TORCH, NUMPY}


def test_generators_that_cannot_be_told_apart_are_not_blamed_one_by_one(jobs):
    lost = jobs.restart(JOB, "--lose", "noise", "--habits", "logs-at-random").lost
    assert list(lost) == ["generators"]
    assert "some may not matter: `for_logging`" in lost["generators"]


def test_a_lost_position_is_not_blamed_on_a_generator(jobs):
    habits = "in-order", "no-dropout", "shared-seed", "logs-at-random"
    lost = jobs.restart(JOB, "--lose", "position", "torch", "noise", "--habits", *habits).lost
    assert list(lost) == ["position"]
    assert "step 7 gets the batch that the uninterrupted run had at step 1" in lost["position"]


def test_a_generator_that_is_restored_and_then_seeds_a_loader(jobs):
    lost = jobs.restart(JOB, "--habits", "shared-seed").lost
    assert list(lost) == [TORCH]
    assert "is restored, but then starting the data loader again draws a seed from it" in lost[TORCH]


def test_a_compiled_model(jobs):
    assert set(jobs.restart(JOB, "--lose", "torch", "ema", "--habits", "compiled").lost) == {TORCH, "ema"}


def test_a_sound_job_loses_no_state_and_no_work(jobs):
    found = jobs.restart(JOB, "--habits", "logs-at-random")
    assert found.is_exact
    assert found.lost == {}
    run = found.runs[0]
    assert lost_work(run, run, found.run, operations=0) == LostWork(done=6, resumed_from=6)
    assert lost_work(run, run, found.run).steps == 6


def test_with_a_tolerance_a_digest_decides_nothing(jobs):
    assert list(jobs.restart(JOB, "--lose", "ema", "scaler", rtol=1e-3).lost) == ["scaler"]


STEP = "train(inputs[step])\n"
SCHEDULED = STEP + "scheduler.step()"
DROPOUT = "model.append(nn.Dropout(0.5))\n"
PLATEAU = "scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=50)\n"
SCALED = """
optimizer.zero_grad()
scaler.scale(model(inputs[step]).square().mean() * (math.inf if step in (2, 5) else 1)).backward()
scaler.step(optimizer), scaler.update()
"""
ACCUMULATES = """
model(inputs[step]).square().mean().backward()
if step % 2:
    optimizer.step(), optimizer.zero_grad()
"""
CRITIC = """
critic = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
second = torch.optim.Adam(critic.parameters())
saved += ["critic"]
"""
ADVERSARIAL = """
fake = model(torch.randn(8, 4))
second.zero_grad()
(critic(fake.detach()) - critic(inputs[step, :, :2])).square().mean().backward()
second.step()
optimizer.zero_grad()
critic(fake).square().mean().backward()
optimizer.step()
"""
REFRESH = "if step % 4 == 3:\n    spare.load_state_dict(model.state_dict())"
KEEPS_RANDOM = {"load": "torch.set_rng_state(checkpoint['extra'])"}
SAVES_RANDOM = "extra = torch.get_rng_state\n"

SOUND = {
    "one cycle": loop(
        "scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 12)\nsaved += ['scheduler']", body=SCHEDULED
    ),
    "schedules in sequence": loop(
        """
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [3])
        saved += ["scheduler"]
        """,
        body=SCHEDULED,
    ),
    "a schedule rebuilt with last_epoch": loop(
        after="scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: 0.9**at, last_epoch=start - 1)",
        body=SCHEDULED,
    ),
    "a schedule rebuilt with an offset": loop(
        after="scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: min(1, (at + start + 1) / 3))",
        body=SCHEDULED,
    ),
    "a schedule that needs only the rate": loop(
        "scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)", body=SCHEDULED
    ),
    "a schedule that is stepped back into place": loop(
        after="""
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: 1.0)
        for _ in range(start):
            scheduler.step()
        """,
        body=SCHEDULED,
    ),
    "a constant schedule": loop("scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)", body=SCHEDULED),
    "a plateau restored by hand": loop(
        PLATEAU + "extra = lambda: (scheduler.best, scheduler.num_bad_epochs)",
        load="scheduler.best, scheduler.num_bad_epochs = checkpoint['extra']",
        body=STEP + "scheduler.step(step)",
    ),
    "skipped steps": loop("scaler = torch.amp.GradScaler('cpu')\nsaved += ['scaler']", body=SCALED),
    "a scaler that is off": loop(
        "scaler = torch.amp.GradScaler('cpu', enabled=False)", body=SCALED.replace("math.inf", "2")
    ),
    "gradients saved in the middle of an accumulation": loop(
        "extra = lambda: [each.grad for each in model.parameters()]",
        load="for each, grad in zip(model.parameters(), checkpoint['extra']):\n    each.grad = grad",
        body=ACCUMULATES,
    ),
    "two optimizers": loop(CRITIC + SAVES_RANDOM + "saved += ['second']", body=ADVERSARIAL, **KEEPS_RANDOM),
    "a cache in a buffer": loop(
        "model.register_buffer('cache', torch.zeros(3), persistent=False)", body=STEP + "model.cache += step"
    ),
    "a spare model for evaluation": loop(
        "spare = copy.deepcopy(model)",
        body=STEP + REFRESH,
    ),
    "a spare model that is refreshed after the last step": loop(
        "spare = copy.deepcopy(model)",
        body=STEP + "if step in (3, 11):\n    spare.load_state_dict(model.state_dict())",
    ),
    "the weights at the start, for a log": loop(
        after="initial, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)"
    ),
    "the previous step's weights, for a log": loop(
        "previous = [each.detach().clone() for each in model.parameters()]",
        body=STEP + "previous = [each.detach().clone() for each in model.parameters()]",
    ),
    "a sum of gradients, for a log": loop(
        "total = [torch.zeros_like(each) for each in model.parameters()]",
        body=STEP + "torch._foreach_add_(total, [each.grad for each in model.parameters()])",
    ),
    "a meter with a state_dict": loop(
        """
        class Meter:
            seen = 0
            def state_dict(self):
                return vars(self)
        meter = Meter()
        meter.seen = 0
        """,
        body=STEP + "meter.seen += 1",
    ),
    "the optimizer, schedule and head of an earlier phase": loop(
        """
        head = nn.Linear(2, 2)
        early = torch.optim.Adam([*model.parameters(), *head.parameters()])
        scheduler = lr_scheduler.StepLR(early, 100)
        """,
        body="""
        if step < 5:
            head(model(inputs[step])).sum().backward()
            early.step(), scheduler.step()
        else:
            train(inputs[step])
        """,
    ),
    "generators seeded at each step": loop(DROPOUT, body="torch.manual_seed(step)\n" + STEP),
    "an optimizer that starts anew at each save": loop(
        "saved = ['model']",
        body="if step % 5 == 0:\n    optimizer = torch.optim.Adam(model.parameters())\n" + STEP,
    ),
}


@pytest.mark.parametrize("save", [1, 2])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_habit(jobs, name, save):
    found = jobs.restart(SOUND[name], save=save)
    assert found.is_exact
    assert found.lost == {}


NOISY_DATA = """
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return inputs[index // 8, index % 8] + torch.rand(())
"""
TARGETED = """
with torch.no_grad():
    aim = target(inputs[step]) + 1
optimizer.zero_grad()
(model(inputs[step]) - aim).square().mean().backward()
optimizer.step()
"""
TARGETED += REFRESH.replace("spare", "target")
EPOCHS = "if step % 5 == 0:\n    batches = iter(loader)\n"

# The script, all that may be named, and words of the explanation.
FAULTY = {
    "a step made twice": (loop(load="start -= 1"), "replay", "step 5 is made a second time"),
    "a step left out": (loop(load="start += 1"), "replay", "step 7 comes next"),
    "a step too many on one batch": (
        loop(load="start -= 1", body="train(inputs[0])"),
        "count",
        "takes 13 steps in all; the uninterrupted run took 12",
    ),
    "a step after the last": (
        loop(load="train(inputs[0])", steps=5),
        "finished",
        "goes on to step 6, although it was finished",
    ),
    "pending gradients": (loop(body=ACCUMULATES), "gradients", "the uninterrupted run had some pending"),
    "a schedule that steps after the save": (
        loop(
            "scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: 0.9**at)\nsaved += ['scheduler']",
            end="scheduler.step()",
        ),
        "scheduler",
        "has last_epoch 4; the uninterrupted run had 5\nthe checkpoint holds the restart's value",
    ),
    "a schedule whose first decay is beyond the run": (
        loop("scheduler = lr_scheduler.StepLR(optimizer, 100)", body=SCHEDULED),
        "scheduler",
        "has last_epoch 0",
    ),
    "a plateau's count": (
        loop(PLATEAU, body=STEP + "scheduler.step(step)"),
        "scheduler",
        "best inf and num_bad_epochs 0",
    ),
    "a scheduler that no variable holds": (
        loop("advance = lr_scheduler.StepLR(optimizer, 3).step", body=STEP + "advance()"),
        "<StepLR 1>",
        "the StepLR (made at train.py:",
    ),
    "a rate that is cut by hand": (
        loop(
            load="optimizer.param_groups[0]['lr'] = 0.01",
            body=STEP + "optimizer.param_groups[0]['lr'] *= 0.5 if step == 2 else 1",
        ),
        "optimizer",
        "has lr 0.01; the uninterrupted run had 0.005",
    ),
    "a scale, and a skipped step": (
        loop("scaler = torch.amp.GradScaler('cpu')", body=SCALED),
        "scaler",
        "has scale 65536 and growth_tracker 0",
    ),
    "the second optimizer": (
        loop(CRITIC + SAVES_RANDOM, body=ADVERSARIAL, **KEEPS_RANDOM),
        "second",
        "has no state",
    ),
    "a generator's noise": (loop(CRITIC + "saved += ['second']", body=ADVERSARIAL), TORCH, "draws from it"),
    "running statistics": (
        loop(load="model[1].reset_running_stats()"),
        "model",
        "has other buffers than the uninterrupted run (1.running_mean",
    ),
    "evaluation mode": (loop(end="if step == 2:\n    model.eval()"), "model", "is in training mode"),
    "dropout, after a warm-up call before loading": (
        loop(DROPOUT + "model(inputs[0])"),
        TORCH,
        "the training step draws from it",
    ),
    "dropout, after an evaluation with gradients on": (
        loop(DROPOUT, end="model.eval()\n[model(each) for each in inputs[:5]]\nmodel.train()"),
        TORCH,
        "the training step",
    ),
    "dropout in a closure": (
        loop(
            DROPOUT,
            body="optimizer.zero_grad()\noptimizer.step(lambda: model(inputs[step]).sum().backward())",
        ),
        TORCH,
        "the training step draws from it",
    ),
    "a batch drawn at random": (
        loop(body="train(inputs[random.randrange(24)])"),
        "Python's global generator",
        "save random.getstate()",
    ),
    "a shuffling loader": (
        loop(
            "loader = DataLoader(inputs.flatten(0, 1), 8, shuffle=True)", body=EPOCHS + "train(next(batches))"
        ),
        TORCH,
        "the data loader draws from it",
    ),
    "a loader's own generator": (
        loop(
            "loader = DataLoader(inputs.flatten(0, 1), 8, True, generator=torch.Generator())",
            body=EPOCHS + "train(next(batches))",
        ),
        "loader.generator",
        "save loader.generator.get_state()",
    ),
    "the seed of a loader's workers": (
        loop(
            NOISY_DATA + "loader = DataLoader(Noisy(), 8, num_workers=1)",
            body=EPOCHS + "train(next(batches))",
        ),
        TORCH,
        "it seeds the data loader's workers",
    ),
    "a sampler's epoch": (
        loop(
            """
             rows = inputs.flatten(0, 1)
             sampler = torch.utils.data.DistributedSampler(rows, 1, 0)
             loader = DataLoader(rows, 8, sampler=sampler)
             """,
            body=EPOCHS + "train(next(batches))",
            end="sampler.set_epoch((step + 1) // 5)",
        ),
        "position",
        "gets the batch that the uninterrupted run had at step 1",
    ),
    "a sampler's seed": (
        loop(
            "from torch.utils.data import DistributedSampler\nrows = inputs.flatten(0, 1)",
            after="loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, 1, 0, seed=start))",
            body=EPOCHS + "train(next(batches))",
        ),
        "batch",
        "step 6 gets another batch",
    ),
    "a target network": (
        loop("target = copy.deepcopy(model).eval()", body=TARGETED),
        "target",
        "save target.state_dict()",
    ),
    "dropout, beside a spare model": (
        loop(DROPOUT + "spare = copy.deepcopy(model)", body=STEP + REFRESH),
        TORCH,
        "the training step",
    ),
    "an average that is updated at each save": (
        loop(
            "swa = swa_utils.AveragedModel(model)",
            body=STEP + "if step % 5 == 4:\n    swa.update_parameters(model)",
        ),
        "swa",
        "has other buffers and weights",
    ),
    "an object with a state_dict": (
        loop(
            """
             class Ramp:
                 def __init__(self):
                     self.weight = 0.5
                 def state_dict(self):
                     return vars(self)
             ramp = Ramp()
             """,
            body="ramp.weight += 0.25\ntrain(inputs[step] * ramp.weight)",
        ),
        "ramp",
        "has weight 0.75; the uninterrupted run had 2",
    ),
    "dropout, late in a long run": (
        loop(DROPOUT, steps=1005, every=1000),
        TORCH,
        "after the restart at step 1000",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_and_nothing_else(jobs, name):
    script, culprit, words = FAULTY[name]
    lost = jobs.restart(script).lost
    assert list(lost) == [culprit]
    assert words in lost[culprit]


def test_a_plain_variable_is_a_lead_and_not_a_cause(jobs):
    body = "weight += 1\noptimizer.zero_grad()\n(model(inputs[step]) - weight).square().sum().backward()\n"
    found = jobs.restart(loop("weight = 0", body=body + "optimizer.step()"))
    assert (found.is_exact, found.lost) == (False, {})
    assert "`weight` is 1, as at the start; the uninterrupted run had 6" in found.rest
