"""An `unsupported` result says whether the framework lacks the feature, or only its adapter."""

import ast
import dataclasses
from pathlib import Path

import pytest

import trainconform
from trainconform import backend as protocol
from trainconform.backend.features import FEATURES, KEYS
from trainconform.errors import UsageError
from verdicts import judge_all

_UNTESTED = "the adapter does not cover {}, so this is untested: {}"
_DECLARED = {
    "trainer.trigger-interval": ("framework", "plain lacks periodic hooks: it has no callbacks"),
    "text.padding": ("adapter", _UNTESTED.format("padded batches of texts", "it has pad()")),
    "snapshot.keeps-newest": (
        "adapter",
        _UNTESTED.format("a limit on the number of checkpoints", "another callback rotates"),
    ),
    "parallel.overflow-skips-step": (
        "adapter",
        _UNTESTED.format("mixed precision on several ranks", "it has autocast"),
    ),
    "parallel.async-isolated": ("framework", "plain lacks background saves: it has one thread"),
    "state.live-view": (
        "neither",
        "this is a convention of Paddle's, and plain does not claim to follow those",
    ),
}


def test_a_declaration_words_the_result():
    results = judge_all("suite.lacking:Declaring", *_DECLARED)
    assert {result.outcome for result in results} == {"unsupported"}
    assert {result.clause: (result.lacking_in, result.message) for result in results} == _DECLARED
    assert results[0].notes == ["in the adapter API, that is Plan.hooks"]


def test_without_a_declaration_the_framework_is_not_blamed():
    hooks, on_ranks, one_slot = judge_all(
        "suite.lacking:Silent", "trainer.trigger-interval", "parallel.async-isolated", "snapshot.keeps-newest"
    )
    assert {(each.outcome, each.lacking_in) for each in (hooks, on_ranks)} == {("unsupported", "")}
    assert hooks.message == (
        "the adapter does not cover periodic hooks, and does not say whether the framework lacks that too"
    )
    assert "Plan.hooks; to say which, list 'trainer.hooks' in framework_lacks or" in hooks.notes[0]
    assert "'parallel.trainer.background'" in on_ranks.notes[0]
    assert one_slot.lacking_in == "framework"


@pytest.mark.parametrize(
    ("backend", "lacking_in"),
    [("RaisesAsDocumentedBefore", ""), ("RaisesItsOwnClass", ""), ("RaisesAndSaysWhich", "framework")],
)
def test_an_adapters_own_exception_keeps_its_words(backend, lacking_in):
    (result,) = judge_all(f"suite.lacking:{backend}", "text.padding")
    assert (result.outcome, result.message, result.lacking_in) == ("unsupported", "no vocabulary", lacking_in)


def test_a_subclass_may_add_what_its_base_lacks():
    (result,) = judge_all("suite.lacking:AddsWhatItsBaseLacks", "text.padding")
    assert (result.outcome, result.lacking_in) == ("pass", "")


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("Misspelt", "'trainer.hoks', which is not an optional feature. Did you mean 'trainer.hooks'?"),
        ("AsAList", 'Mine.adapter_lacks must be like {"trainer.hooks": "why"}'),
        ("WithoutAReason", "must give a reason for 'text'"),
        ("InBoth", "Mine.adapter_lacks lists 'text', and so does framework_lacks"),
        ("HasTheStore", "lists 'stores', but `stores` is ('s3',)"),
    ],
)
def test_a_wrong_declaration_is_refused(backend, words):
    with pytest.raises(UsageError) as refusal:
        judge_all(f"suite.lacking:{backend}")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("backend", "clause", "words"),
    [
        ("HasThePart", "text.padding", "Mine.framework_lacks lists 'text', but text() returns that part"),
        ("HasTheMethod", "text.pre-split", "but PlainText defines encode_batch"),
        ("HasTheField", "trainer.stops-at-limit", "but PlainTrainer.supports lists it too"),
        ("HasTheFieldOnRanks", "parallel.overflow-skips-step", "but PlainRankTrainer.supports lists it too"),
        ("RaisesWithATypo", "text.padding", "found 'adaptor'"),
    ],
)
def test_a_part_that_contradicts_a_declaration_is_an_error(backend, clause, words):
    (result,) = judge_all(f"suite.lacking:{backend}", clause)
    assert result.outcome == "error" and words in result.message


def test_the_features_are_those_of_the_protocol():
    plans = (protocol.Plan, protocol.LoaderPlan, protocol.ReplicaPlan, protocol.GraphPlan)
    optional = {
        (plan.__name__, each.name) for plan in plans for each in dataclasses.fields(plan) if each.metadata
    }
    assert optional == {member for member, key in KEYS.items() if FEATURES[key].is_field}
    for owner, member in KEYS.keys() - optional - {("Backend", "stores")}:
        method = getattr(getattr(protocol, owner), member)
        with pytest.raises(protocol.Unsupported) as raised:
            method(*[None] * method.__code__.co_argcount)
        assert raised.value.feature == KEYS[owner, member]


def test_each_unsupported_in_the_source_says_which():
    """This covers what no test here can reach, such as a GPU. In an audit it is always "neither"."""
    package = Path(trainconform.__file__).parent
    says_which = {
        f"{path}:{node.lineno}": any(each.arg in ("lacking_in", "feature") for each in node.keywords)
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "audit") and "Unsupported(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Unsupported"
    }
    assert says_which and [place for place, does in says_which.items() if not does] == []
