import pytest

from trainconform.errors import UsageError
from trainconform.report import detail
from verdicts import judge_all


def test_glue_is_named_on_its_clauses_and_earns_no_pass():
    touched, done, other = judge_all(
        "suite.declaring:Glued", "state.round-trip", "state.buffers", "state.mismatch-reported"
    )
    assert (touched.outcome, touched.glue) == ("pass", ["copies the buffers"])
    assert (done.outcome, done.lacking_in) == ("unsupported", "framework")
    assert done.message == "the framework leaves this to its user: copies the buffers"
    assert (other.outcome, other.glue) == ("pass", [])


def test_only_an_option_that_passes_whole_is_shown_as_passing():
    (result,) = judge_all("suite.declaring:WithOptions", "state.round-trip")
    assert (result.outcome, result.passes_with) == ("violation", ["exact=True"])
    assert detail.heading(result).endswith("; passes with exact=True")
    useless, absent, untraced = result.notes[-3:]
    assert useless.startswith("with useless=True it gave violation: eager mode")
    assert absent.startswith("with absent=True it gave error: module 'plain' has no 'Absent'")
    assert untraced == "with untraced=True it gave no violation, but it did not run in full"


def _set_up_of_each(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKEND_LOG", str(log := tmp_path / "log"))
    (result,) = judge_all(f"suite.declaring:{backend}", "state.round-trip")
    return result, {name: rest for name, *rest in map(str.split, log.read_text().splitlines())}


def test_an_option_shares_the_import_unless_it_has_a_set_up_of_its_own(tmp_path, monkeypatch):
    result, seen = _set_up_of_each("Host", tmp_path, monkeypatch)
    assert (result.outcome, result.passes_with) == ("violation", ["Guest", "WithInit"])
    same, nameless = result.notes[-2:]
    assert same.startswith("with SameFault it gave violation") and "must set `name`" in nameless
    assert seen["Guest"] == seen["SameFault"] == seen["Host"] == [seen["Host"][0], "warm"]
    assert seen["WithInit"][0] != seen["Host"][0] and seen["WithInit"][1:] == ["init", "warm"]


def test_an_option_inherits_nothing_that_the_default_has_set_up(tmp_path, monkeypatch):
    result, seen = _set_up_of_each("HostWithInit", tmp_path, monkeypatch)
    assert result.passes_with == ["Guest"]
    assert (seen["HostWithInit"][1:], seen["Guest"][1:]) == (["init", "warm"], ["warm"])


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("MisspeltGlue", "the glue 'copies' of plain: no clause matches 'state.bufers'. Did you mean"),
        ("MisspeltOption", "the option 'x' of plain: no clause matches 'stat.*'"),
        ("OptionGivenAsClass", '"module:Class"'),
        ("FailsToWarmUp", "raised in warm_up()"),
    ],
)
def test_a_wrong_declaration_is_refused(backend, words):
    with pytest.raises(UsageError) as refusal:
        judge_all(f"suite.declaring:{backend}")
    assert words in str(refusal.value)
