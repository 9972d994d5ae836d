"""A clause accepts every correct design, still finds a fault in one, and blames no other clause's fault."""

import pytest

from verdicts import judge_all

ON_THE_DATA = ("resume.data-order", "resume.epoch-order", "resume.optimizer", "trainer.stops-at-limit")
ON_HOOKS = ("trainer.trigger-interval", "resume.triggers-once")
ON_SCALING = ("precision.overflow-skips-step", "resume.loss-scale")
ON_STOPPING = ("resume.early-stopping", "resume.stays-stopped")
AS_REQUESTED = ("precision.as-requested",)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)


@pytest.mark.parametrize(
    ("backend", "clauses", "outcome", "words"),
    [
        ("CarriesRowsOver", ON_THE_DATA, "pass", ""),
        ("DropsTheLastRows", ON_THE_DATA, "pass", "whole batches"),
        ("PadsTheLastBatch", ON_THE_DATA, "pass", "whole batches"),
        ("CarriesOverAndRestartsTheEpoch", ON_THE_DATA[:1], "violation", "still unseen in this epoch"),
        ("CarriesOverAndRestartsTheEpoch", ON_THE_DATA[1:], "pass", "whole batches"),
        ("SamplesWithReplacement", ON_THE_DATA[:1], "not-run", "do not have each sample once"),
        ("RefusesEpochHooks", ON_HOOKS, "pass", "the loop has no epochs"),
        ("IgnoresEpochHooks", ON_HOOKS, "pass", "the loop has no epochs"),
        ("HasEpochsAndNoEpochHooks", ON_HOOKS[:1], "violation", "the hook for every 2 epochs"),
        ("NoEpochsAndLateHooks", ON_HOOKS, "violation", "iteration"),
        ("WarnsOfFloat32", AS_REQUESTED, "pass", "float32, and warns: 'this device has no such type"),
        ("WarnsOfFloat32", ON_SCALING, "not-run", "the layers compute in float32"),
        ("RefusesHalves", AS_REQUESTED, "pass", "bfloat16 is refused with ValueError: it needs a GPU"),
        ("PrintsAndStaysInFloat32", AS_REQUESTED, "not-run", "it prints 'mixed precision: on"),
        ("LeavesSkippedStepsUncounted", ON_SCALING, "pass", ""),
        ("ChecksPatienceBeforeTheNextStep", ON_STOPPING, "pass", ""),
        ("CannotKeepTheBest", ("resume.same-snapshots",), "pass", "see snapshot.keeps-best"),
        ("ForgetsTheMomentsAndHasAnAverage", ("resume.weight-average",), "not-run", "see resume.optimizer"),
        (
            "FromTheLastRelease",
            (*AS_REQUESTED, *ON_SCALING, *ON_STOPPING, "resume.weight-average"),
            "unsupported",
            "the adapter does not cover",
        ),
    ],
)
def test_the_verdict_on_another_design(backend, clauses, outcome, words):
    for result in judge_all(f"other_designs:{backend}", *clauses):
        assert result.outcome == outcome, (result.clause, result.message, result.output)
        assert words in " ".join([result.message, *result.notes]), result.clause
